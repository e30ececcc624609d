// Package harness runs the real Caddy binary as a subprocess, beside stand-in
// upstreams that keep their own record of what they served and were paid.
package harness

import (
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"time"
)

// Patience bounds every wait. It is long because the machine may be busy, and
// is never a claim about speed.
const Patience = 60 * time.Second

// T is the part of testing.TB that the harness uses. Commands get one from Main.
type T interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
	Failed() bool
	Cleanup(func())
	TempDir() string
}

// Eventually waits until done reports true, and fails after Patience.
func Eventually(t T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Program returns the path of the first of names that is on PATH. Without one
// the test is skipped, or fails if the variable CI is set.
func Program(t T, names ...string) string {
	t.Helper()
	for _, name := range names {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	if os.Getenv("CI") != "" {
		t.Fatalf("%s is not on PATH, and under CI no test may skip", names[0])
	}
	t.Skipf("%s is not on PATH", names[0])
	return ""
}

// Port returns a loopback port that stays reserved until the test ends, also
// while nothing listens on it. So does the port 10000 above, for a cluster bus.
//
// Caddy listens with SO_REUSEPORT, so two servers on one port would share its
// requests without an error. The ports lie below those of outgoing connections,
// and every process that uses the harness claims one by holding a UDP socket.
func Port(t T) int {
	t.Helper()
	for range 1000 {
		port := 10000 + rand.IntN(10000)
		claim, err := net.ListenPacket("udp", loopback(port+10000))
		if err != nil {
			continue
		}
		if isFree(port) && isFree(port+10000) {
			t.Cleanup(func() { claim.Close() })
			return port
		}
		claim.Close()
	}
	t.Fatalf("found no free port")
	return 0
}

// Addr returns 127.0.0.1 with a new Port.
func Addr(t T) string {
	t.Helper()
	return loopback(Port(t))
}

func loopback(port int) string { return fmt.Sprintf("127.0.0.1:%d", port) }

func isFree(port int) bool {
	listener, err := net.Listen("tcp", loopback(port))
	return err == nil && listener.Close() == nil
}

// Main runs a command's body as if it were a test, cleans up, and exits.
func Main(body func(T)) {
	t := new(command)
	var done sync.WaitGroup
	for steps := []func(){func() { body(t) }}; len(steps) > 0; steps, t.cleanups = t.cleanups, nil {
		for _, step := range slices.Backward(steps) {
			done.Go(step) // Fatalf ends the goroutine
			done.Wait()
		}
	}
	if t.Failed() {
		os.Exit(1)
	}
	os.Exit(0)
}

type command struct {
	mu       sync.Mutex
	failed   bool
	cleanups []func()
}

func (*command) Helper()                         {}
func (*command) Logf(format string, args ...any) { log.Printf(format, args...) }

func (c *command) Errorf(format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failed = true
	log.Printf(format, args...)
}

func (c *command) Fatalf(format string, args ...any) {
	c.Errorf(format, args...)
	runtime.Goexit()
}

func (c *command) Skipf(format string, args ...any) { c.Fatalf(format, args...) }

func (c *command) Failed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failed
}

func (c *command) Cleanup(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cleanups = append(c.cleanups, f)
}

func (c *command) TempDir() string {
	dir, err := os.MkdirTemp("", "caddy-budget-")
	if err != nil {
		c.Fatalf("%v", err)
	}
	c.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}
