//go:build !linux

package harness

import "os/exec"

// DieWithParent does nothing here: only Linux can end a process with its parent.
func DieWithParent(*exec.Cmd) {}
