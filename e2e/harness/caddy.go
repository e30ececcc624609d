package harness

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Site returns a Caddyfile with one site, which a Caddy serves at its URL.
// Globals are lines for the global options block.
func Site(body string, globals ...string) string {
	return fmt.Sprintf("{\ndefault_bind 127.0.0.1\n%s\n}\nhttp://:{$PORT} {\n%s\n}\n", strings.Join(globals, "\n"), body)
}

// Caddy is one installation: a home directory, ports and at most one process.
// The test fails if any of its processes reports a data race or a panic.
type Caddy struct {
	// Binary is the program to run; by default the one under test.
	Binary string
	// Dir is the home and working directory.
	Dir string
	// Env holds NAME=value pairs. Nothing else is inherited but PATH. It starts
	// with the directories, CADDY_ADMIN, and PORT, which is the port of Addr.
	Env []string
	// Addr is a host and port for a site, and URL is the same with "http://".
	Addr, URL string
	// AdminAddr and AdminURL locate the admin endpoint.
	AdminAddr, AdminURL string
	// ConfigPath is the file that Configure wrote last.
	ConfigPath string

	t       T
	output  output
	process *os.Process
	exited  chan struct{}
}

// New returns a Caddy that is not running yet. Env adds NAME=value pairs.
func New(t T, env ...string) *Caddy {
	t.Helper()
	// Daily counters would reset in the middle of a test that ran over midnight.
	if left := time.Until(time.Now().Truncate(24 * time.Hour).Add(24 * time.Hour)); left < 2*Patience {
		time.Sleep(left)
	}
	port := Port(t)
	c := &Caddy{t: t, Dir: t.TempDir(), Addr: loopback(port), AdminAddr: Addr(t)}
	c.URL, c.AdminURL = "http://"+c.Addr, "http://"+c.AdminAddr
	c.Env = append([]string{
		"PATH=" + os.Getenv("PATH"),
		"HOME=" + c.Dir,
		"XDG_DATA_HOME=" + filepath.Join(c.Dir, "data"),
		"XDG_CONFIG_HOME=" + filepath.Join(c.Dir, "config"),
		"CADDY_ADMIN=" + c.AdminAddr,
		"PORT=" + strconv.Itoa(port),
		"GORACE=atexit_sleep_ms=0",
	}, env...)
	t.Cleanup(func() {
		c.Kill()
		c.checkOutput(c.Output())
		if out := c.Output(); t.Failed() && out != "" {
			t.Logf("the end of Caddy's output:\n%s", out[max(0, len(out)-4000):])
		}
	})
	return c
}

// Start runs a new Caddy on config, which is a Caddyfile or JSON, and returns
// once it serves.
func Start(t T, config string, env ...string) *Caddy {
	t.Helper()
	c := New(t, env...)
	c.Configure(config)
	c.Start()
	return c
}

// LedgerPath returns where the ledger is unless the config moves it.
func (c *Caddy) LedgerPath() string {
	return filepath.Join(c.Dir, "data", "caddy", "budget", "ledger.db")
}

// Configure writes the config that the next start or reload reads.
func (c *Caddy) Configure(config string) {
	c.t.Helper()
	name := "Caddyfile"
	if json.Valid([]byte(config)) {
		name = "caddy.json"
	}
	c.ConfigPath = c.WriteFile(name, config)
}

// WriteFile writes a file in Dir and returns its path.
func (c *Caddy) WriteFile(name, content string) string {
	c.t.Helper()
	path := filepath.Join(c.Dir, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		c.t.Fatalf("%v", err)
	}
	return path
}

// Start starts the process, also after Stop or Kill, and returns once it serves.
func (c *Caddy) Start() {
	c.t.Helper()
	if err := c.TryStart(); err != nil {
		c.t.Fatalf("%v", err)
	}
}

// TryStart is Start for a config that may not load. The error holds the output.
func (c *Caddy) TryStart() error {
	c.t.Helper()
	if c.process != nil {
		c.t.Fatalf("Caddy is running already")
	}
	pingback, err := net.Listen("tcp", loopback(0))
	if err != nil {
		return err
	}
	defer pingback.Close()
	cmd := c.Command(context.Background(), "run", "--config", c.ConfigPath, "--pingback", pingback.Addr().String())
	cmd.Stdout, cmd.Stderr = &c.output, &c.output
	before := len(c.Output())
	if err := cmd.Start(); err != nil {
		return err
	}
	ready, exited := make(chan struct{}), make(chan struct{})
	c.process, c.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait() // a kill is no failure, and the output tells the rest
		close(exited)
	}()
	go func() {
		if conn, err := pingback.Accept(); err == nil {
			conn.Close()
			close(ready)
		}
	}()
	select {
	case <-ready:
		return nil
	case <-exited:
	case <-time.After(Patience):
	}
	c.Kill()
	return fmt.Errorf("caddy did not start:\n%s", c.Output()[before:])
}

// PID returns the id of the running process.
func (c *Caddy) PID() int { return c.process.Pid }

// Stop ends the process cleanly, with SIGTERM, and waits for it.
func (c *Caddy) Stop() {
	c.t.Helper()
	c.end(syscall.SIGTERM)
}

// Kill is kill -9. It does nothing if no process runs.
func (c *Caddy) Kill() {
	c.t.Helper()
	c.end(syscall.SIGKILL)
}

func (c *Caddy) end(signal os.Signal) {
	c.t.Helper()
	if c.process == nil {
		return
	}
	if err := c.process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		c.t.Fatalf("%v", err)
	}
	select {
	case <-c.exited:
	case <-time.After(Patience):
		c.t.Fatalf("Caddy did not exit on %v", signal)
	}
	c.process = nil
	Client.CloseIdleConnections()
}

// Restart is Stop, then Start.
func (c *Caddy) Restart() {
	c.t.Helper()
	c.Stop()
	c.Start()
}

// Crash is Kill, then Start.
func (c *Caddy) Crash() {
	c.t.Helper()
	c.Kill()
	c.Start()
}

// Reload loads config into the running process, also if it is unchanged.
func (c *Caddy) Reload(config string) {
	c.t.Helper()
	if err := c.TryReload(config); err != nil {
		c.t.Fatalf("%v", err)
	}
}

// TryReload is Reload for a config that may not load. After an error, which
// holds the command's output, the next start reads the earlier config.
func (c *Caddy) TryReload(config string) error {
	c.t.Helper()
	earlier, err := os.ReadFile(c.ConfigPath)
	if err != nil {
		return err
	}
	c.Configure(config)
	if _, err = c.Run("reload", "--force", "--config", c.ConfigPath, "--address", c.AdminAddr); err != nil {
		c.Configure(string(earlier))
	}
	Client.CloseIdleConnections() // the old server is closing them
	return err
}

// Validate runs caddy validate on a Caddyfile, which it saves as check/Caddyfile.
func (c *Caddy) Validate(caddyfile string) error {
	c.t.Helper()
	if err := os.MkdirAll(filepath.Join(c.Dir, "check"), 0o700); err != nil {
		return err
	}
	_, err := c.Run("validate", "--config", c.WriteFile("check/Caddyfile", caddyfile))
	return err
}

// Command prepares "caddy args..." in this Caddy's directory and environment.
func (c *Caddy) Command(ctx context.Context, args ...string) *exec.Cmd {
	c.t.Helper()
	if c.Binary == "" {
		c.Binary = Binary(c.t)
	}
	cmd := exec.CommandContext(ctx, c.Binary, args...)
	cmd.Dir, cmd.Env = c.Dir, c.Env
	DieWithParent(cmd)
	return cmd
}

// Run runs "caddy args..." to its end and returns its standard output. An
// error holds its standard error.
func (c *Caddy) Run(args ...string) (string, error) {
	c.t.Helper()
	if c.Binary == "" {
		c.Binary = Binary(c.t) // a first build may outlast Patience
	}
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	var stderr bytes.Buffer
	cmd := c.Command(ctx, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	c.checkOutput(stderr.String())
	if ctx.Err() != nil {
		c.t.Fatalf("caddy %s hung:\n%s", args[0], &stderr)
	}
	if err != nil {
		err = fmt.Errorf("caddy %s: %w\n%s", args[0], err, &stderr)
	}
	return string(out), err
}

// MustRun is Run for a command that has to succeed.
func (c *Caddy) MustRun(args ...string) string {
	c.t.Helper()
	out, err := c.Run(args...)
	if err != nil {
		c.t.Fatalf("%v", err)
	}
	return out
}
