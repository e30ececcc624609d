//go:build unix

// Package valkeytest runs real Redis and Valkey servers on loopback, for tests.
package valkeytest

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/valkey-io/valkey-go"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// The programs that a Server can be.
const (
	Redis  = "redis-server"
	Valkey = "valkey-server"
)

// Server is one server with its files. It is killed when the test ends.
type Server struct {
	// Addr is its host and port, and Dir holds its data.
	Addr, Dir string
	// User and Password, if set, are those with which its methods connect.
	User, Password string

	t       harness.T
	program string
	args    []string
	cmd     *exec.Cmd
}

// New returns a server that is not running yet. It is set up as the docs say,
// and then by config, whose lines are those of a config file.
func New(t harness.T, program string, config ...string) *Server {
	t.Helper()
	return create(t, program, append([]string{"appendonly yes", "appendfsync always", `save ""`, "repl-diskless-sync-delay 0"}, config...))
}

func create(t harness.T, program string, config []string, args ...string) *Server {
	t.Helper()
	s := &Server{t: t, program: harness.Program(t, program), Addr: harness.Addr(t), Dir: t.TempDir()}
	_, port, _ := net.SplitHostPort(s.Addr)
	path := filepath.Join(s.Dir, "server.conf")
	config = append([]string{"bind 127.0.0.1", "port " + port, "logfile server.log", fmt.Sprintf("dir %q", s.Dir)}, config...)
	if err := os.WriteFile(path, []byte(strings.Join(config, "\n")+"\n"), 0o600); err != nil {
		t.Fatalf("%v", err)
	}
	s.args = append([]string{path}, args...)
	t.Cleanup(s.Kill)
	return s
}

// Start runs a new Redis server, as New describes it.
func Start(t harness.T, config ...string) *Server {
	t.Helper()
	s := New(t, Redis, config...)
	s.Start()
	return s
}

// URL returns the server's address as a store's URL.
func (s *Server) URL() string { return "redis://" + s.Addr }

// Start starts the server, also after Kill, and returns once it has loaded its data.
func (s *Server) Start(args ...string) {
	s.t.Helper()
	s.cmd = exec.Command(s.program, slices.Concat(s.args, args)...)
	harness.DieWithParent(s.cmd)
	if err := s.cmd.Start(); err != nil {
		s.t.Fatalf("%v", err)
	}
	harness.Eventually(s.t, s.program+" to start", func() bool {
		_, err := s.try("PING")
		return err == nil || strings.Contains(err.Error(), "NOAUTH")
	})
}

// Kill is kill -9. It does nothing if the server is not running.
func (s *Server) Kill() {
	if s.cmd != nil {
		_ = s.cmd.Process.Kill() // it may have ended by itself
		_ = s.cmd.Wait()
		s.cmd = nil
	}
}

// Wipe deletes the data of a server that is not running.
func (s *Server) Wipe() {
	if err := os.RemoveAll(filepath.Join(s.Dir, "appendonlydir")); err != nil {
		s.t.Fatalf("%v", err)
	}
}

// Written returns all that the server has put in its append-only files.
func (s *Server) Written() string {
	paths, _ := filepath.Glob(filepath.Join(s.Dir, "appendonlydir", "*.aof")) // the pattern is valid
	var all []byte
	for _, path := range paths {
		content, err := os.ReadFile(path)
		if err != nil {
			s.t.Fatalf("%v", err)
		}
		all = append(all, content...)
	}
	if len(all) == 0 {
		s.t.Fatalf("the server has written nothing")
	}
	return string(all)
}

// Freeze stops the process with its connections open, until Thaw.
func (s *Server) Freeze() { s.signal(syscall.SIGSTOP) }

// Thaw undoes Freeze.
func (s *Server) Thaw() { s.signal(syscall.SIGCONT) }

func (s *Server) signal(signal syscall.Signal) {
	if err := s.cmd.Process.Signal(signal); err != nil {
		s.t.Fatalf("%v", err)
	}
}

func (s *Server) try(command ...string) (valkey.ValkeyMessage, error) {
	client, err := valkey.NewClient(valkey.ClientOption{
		InitAddress: []string{s.Addr}, Username: s.User, Password: s.Password, ForceSingleClient: true, DisableCache: true, DisableRetry: true,
		PipelineMultiplex: -1, RingScaleEachConn: 1, ReadBufferEachConn: 4096, WriteBufferEachConn: 4096,
	})
	if err != nil {
		return valkey.ValkeyMessage{}, err
	}
	defer client.Close()
	return client.Do(context.Background(), client.B().Arbitrary(command[0]).Args(command[1:]...).Build()).ToMessage()
}

// Do sends a command that has to succeed, and returns its result as plain Go values.
func (s *Server) Do(command ...string) any {
	s.t.Helper()
	message, err := s.try(command...)
	var result any
	if err == nil {
		result, err = message.ToAny()
	}
	if err != nil {
		s.t.Fatalf("%s: %v", command[0], err)
	}
	return result
}

// Await waits until the result of a command holds text.
func (s *Server) Await(text string, command ...string) {
	s.t.Helper()
	harness.Eventually(s.t, fmt.Sprint(command, " to show ", text), func() bool {
		message, err := s.try(command...)
		result, _ := message.ToAny()
		return err == nil && strings.Contains(fmt.Sprint(result), text)
	})
}

// Keys returns the names of all keys.
func (s *Server) Keys() (keys []string) {
	s.t.Helper()
	for _, key := range s.Do("KEYS", "*").([]any) {
		keys = append(keys, key.(string))
	}
	return keys
}

// Calls returns how many commands whose name starts with prefix have been run.
func (s *Server) Calls(prefix string) (n int) {
	s.t.Helper()
	for line := range strings.Lines(s.Do("INFO", "commandstats").(string)) {
		var calls int
		if _, rest, ok := strings.Cut(line, ":calls="); ok && strings.HasPrefix(line, "cmdstat_"+prefix) {
			_, _ = fmt.Sscanf(rest, "%d", &calls) // INFO has a number there
		}
		n += calls
	}
	return n
}

// BytesSent returns how much the server has sent to all clients.
func (s *Server) BytesSent() int64 { return int64(s.figure("total_net_output_bytes")) }

// CPU returns the processor time that the server has used.
func (s *Server) CPU() time.Duration {
	return time.Duration((s.figure("used_cpu_sys") + s.figure("used_cpu_user")) * float64(time.Second))
}

// figure returns a number from INFO.
func (s *Server) figure(name string) (n float64) {
	s.t.Helper()
	_, rest, _ := strings.Cut(s.Do("INFO").(string), "\n"+name+":")
	if _, err := fmt.Sscan(rest, &n); err != nil {
		s.t.Fatalf("INFO has no %s: %v", name, err)
	}
	return n
}
