package main

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// The figures mean nothing here. The command ends at any answer that a row does
// not expect, so this shows that each row measures what it says.
func TestEveryRowRuns(t *testing.T) {
	harness.Program(t, "redis-server")
	out, err := exec.Command("go", "run", "-race=false", ".", "-rounds", "1", "-round", "1ms", "-keys", "1000",
		"-only", "^[^nH]").CombinedOutput() // all but nginx and HAProxy, which are not ours
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	rows := []string{"engine, busy key", "dashboard"}
	for _, s := range scenarios() {
		rows = append(rows, s.name)
	}
	for _, row := range rows {
		if !strings.Contains(string(out), "| "+row+" |") {
			t.Errorf("there is no row %q in:\n%s", row, out)
		}
	}
}
