//go:build unix

package valkeytest

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Dump returns the commands that make all of the server's keys again, one a line,
// without their expiry. Unlike an RDB file, every version of either server reads them.
func (s *Server) Dump() string {
	s.t.Helper()
	var dump strings.Builder
	line := func(words ...string) {
		for i, word := range words {
			words[i] = strconv.QuoteToASCII(word)
		}
		fmt.Fprintln(&dump, strings.Join(words, " "))
	}
	for _, key := range slices.Sorted(slices.Values(s.Keys())) {
		switch kind := s.Do("TYPE", key); kind {
		case "string":
			line("SET", key, s.Do("GET", key).(string))
		case "hash":
			fields := s.Do("HGETALL", key).(map[string]any)
			for _, field := range slices.Sorted(maps.Keys(fields)) {
				line("HSET", key, field, fields[field].(string))
			}
		case "zset":
			for _, pair := range s.Do("ZRANGE", key, "0", "-1", "WITHSCORES").([]any) {
				line("ZADD", key, strconv.FormatFloat(pair.([]any)[1].(float64), 'f', -1, 64), pair.([]any)[0].(string))
			}
		case "stream":
			for _, entry := range s.Do("XRANGE", key, "-", "+").([]any) {
				words := []string{"XADD", key, entry.([]any)[0].(string)}
				for _, word := range entry.([]any)[1].([]any) {
					words = append(words, word.(string))
				}
				line(words...)
			}
		default:
			s.t.Fatalf("%s is a %s, which cannot be dumped", key, kind)
		}
	}
	return dump.String()
}

// Load runs the commands that Dump returned.
func (s *Server) Load(dump string) {
	s.t.Helper()
	for line := range strings.Lines(dump) {
		var words []string
		for line = strings.TrimSpace(line); line != ""; {
			quoted, err := strconv.QuotedPrefix(line)
			if err != nil {
				s.t.Fatalf("a dump has the line %s", line)
			}
			word, _ := strconv.Unquote(quoted) // QuotedPrefix has checked it
			words, line = append(words, word), strings.TrimSpace(line[len(quoted):])
		}
		s.Do(words...)
	}
}
