package valkeystore

import (
	"strings"
	"testing"
)

func TestAURLIsReadAsPeopleWriteIt(t *testing.T) {
	for url, want := range map[string]string{
		"redis://cache":                             "cache:6379",
		" REDIS://cache:7000/ \r\n":                 "cache:7000",
		"valkeys://[::1]:7000/2?prefix=staging:":    "[::1]:7000",
		"redis://u:p%40ss@a:1?addr=b:2&addr=c":      "a:1, b:2, c:6379",
		"redis://s:26379?master_set=m&addr=t:26379": "s:26379, t:26379",
	} {
		if config, err := ParseURL(url); err != nil || config.String() != want {
			t.Errorf("%q: got %q and %v, want %q", url, config, err, want)
		}
	}
}

func TestABadURLIsRefusedWithItsCauseAndWithoutItsPassword(t *testing.T) {
	for url, cause := range map[string]string{
		"":                                       "is empty",
		"cache:6379":                             "must start with redis://",
		"http://:s3cret@cache":                   "must start with redis://",
		"redis://":                               "no host",
		"redis://:@cache":                        "password in the URL is empty",
		"redis://s3cret@cache":                   "no password",
		"redis://:s3cret/x@cache":                "percent-encode",
		"redis://u:1/s3cret@cache":               "percent-encode",
		"redis://u:1?s3cret@cache":               "percent-encode",
		"redis://u:1#s3cret@cache":               "percent-encode",
		"redis://:s3cret%@cache":                 "percent-encode",
		"redis://:s3cret@cache:port":             "malformed",
		"redis://:s3cret@cache/zero":             "number of a database",
		"redis://cache?prefx=a":                  `unknown parameter "prefx"`,
		"redis://cache?prefix=":                  "prefix in the URL is empty",
		"redis://cache?prefix=a&prefix=b":        "more than once",
		"redis://cache?prefix=%7Ba%7D":           "one node",
		"redis://cache?require_aof=maybe":        "true or false",
		"redis://cache?ca_file=ca.pem":           "rediss://",
		"rediss://cache?ca_file=missing.pem":     "missing.pem",
		"rediss://cache?ca_file=config_test.go":  "no PEM certificate",
		"redis://cache?sentinel_password=s3cret": "without master_set",
	} {
		if _, err := ParseURL(url); err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%q: got %v, want an error that says %q", url, err, cause)
		}
	}
}
