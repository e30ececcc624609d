package harness

import (
	"encoding/json"
	"regexp"
	"strings"
	"sync"
)

// output collects what the processes of one Caddy print.
type output struct {
	mu   sync.Mutex
	text strings.Builder
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

// Output returns all that this Caddy's servers have printed, over all restarts.
func (c *Caddy) Output() string {
	c.output.mu.Lock()
	defer c.output.mu.Unlock()
	return c.output.text.String()
}

var crashPattern = regexp.MustCompile(`(?m)WARNING: DATA RACE|^panic: |^fatal error: |panic serving`)

// caddysOwnRace matches the start of the reports that reverse_proxy gives without
// any budget too: HTTP/2 closes a request's body while it is being read, and a dial
// that has outlasted its request reads the variables that a second proxy sets.
var caddysOwnRace = regexp.MustCompile(`WARNING: DATA RACE\n(.*\n.*reverseproxy\.\(\*bodyNopCloserIfNotRead\)|` +
	`[^=]*?caddyhttp\.GetVar\(\)\n.*\n.*\(\*HTTPTransport\)\.NewTransport)`)

func (c *Caddy) checkOutput(text string) {
	c.t.Helper()
	text = caddysOwnRace.ReplaceAllString(text, "")
	if at := crashPattern.FindStringIndex(text); at != nil {
		c.t.Errorf("Caddy raced or panicked:\n%s", text[at[0]:min(len(text), at[0]+8000)])
	}
}

// Log is one line of Caddy's JSON log.
type Log struct {
	Level, Logger, Msg string
	// Fields holds every member, and Line the text.
	Fields map[string]any `json:"-"`
	Line   string         `json:"-"`
}

// Logs returns the log lines that contain all of texts.
func (c *Caddy) Logs(texts ...string) []Log {
	var logs []Log
	for line := range strings.Lines(c.Output()) {
		log := Log{Line: line}
		if containsAll(line, texts) && json.Unmarshal([]byte(line), &log) == nil && json.Unmarshal([]byte(line), &log.Fields) == nil {
			logs = append(logs, log)
		}
	}
	return logs
}

// WaitLog waits for a log line that contains all of texts, and returns the first.
func (c *Caddy) WaitLog(texts ...string) Log {
	c.t.Helper()
	Eventually(c.t, "a log line has "+strings.Join(texts, " and "), func() bool { return len(c.Logs(texts...)) > 0 })
	return c.Logs(texts...)[0]
}

func containsAll(line string, texts []string) bool {
	for _, text := range texts {
		if !strings.Contains(line, text) {
			return false
		}
	}
	return true
}
