package main

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// Both rivals count by the same header as the gateway does, in memory only.
// LISTEN, UPSTREAM and RATE are filled in.
const (
	nginxConfig = `daemon off;
worker_processes auto;
pid nginx.pid;
error_log /dev/null crit;
events {}
http {
	access_log off;
	client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
	keepalive_requests 1000000000;
	limit_req_zone $http_x_api_key zone=keys:10m rate=RATEr/m;
	limit_req_status 429;
	upstream api { server UPSTREAM; keepalive 64; keepalive_requests 1000000000; }
	server {
		listen LISTEN;
		location / {
			limit_req zone=keys burst=RATE nodelay;
			proxy_http_version 1.1;
			proxy_set_header Connection "";
			proxy_pass http://api;
		}
	}
}
`
	haproxyConfig = `defaults
	mode http
	timeout connect 5s
	timeout client 1m
	timeout server 1m
listen gateway
	bind LISTEN
	stick-table type string size 1m expire 1d store http_req_cnt
	http-request track-sc0 req.hdr(x-api-key)
	http-request return status 429 if { sc_http_req_cnt(0) gt RATE }
	server api UPSTREAM
`
)

// rivals measures other servers' limiters against the same baselines.
func (b *bench) rivals() {
	message := request(http.MethodPost, "/call", `{"size":"small"}`, busyKey)
	for _, rival := range []struct {
		name, config string
		command      []string
	}{
		{"nginx `limit_req`", nginxConfig, []string{"nginx", "-p", ".", "-e", "stderr", "-c", "config"}},
		{"HAProxy stick table", haproxyConfig, []string{"haproxy", "-db", "-f", "config"}},
	} {
		for _, mode := range []struct {
			name, rate string
			status     int
		}{{"admitted", large, http.StatusOK}, {"refused", "1", http.StatusTooManyRequests}} {
			name := rival.name + ", " + mode.name
			b.row(name, func(t harness.T) {
				listen, api, dir := harness.Addr(t), upstream(t, anyAnswer), t.TempDir()
				config := strings.NewReplacer("LISTEN", listen, "UPSTREAM", api, "RATE", mode.rate).Replace(rival.config)
				check(t, os.WriteFile(filepath.Join(dir, "config"), []byte(config), 0o600))
				if !serve(t, dir, listen, rival.command...) {
					return
				}
				useUp(t, listen, message)
				against, _, theirs := baseline(t, api, message, mode.status, mode.status != http.StatusOK)
				b.compare(name, against, httpLoad(t, listen, message, mode.status), theirs)
				fmt.Println(" | |")
			})
		}
	}
}

// startRedis starts a server that syncs every write.
func startRedis(t harness.T) (addr string, found bool) {
	addr = harness.Addr(t)
	host, port, _ := net.SplitHostPort(addr)
	return addr, serve(t, t.TempDir(), addr,
		"redis-server", "--bind", host, "--port", port, "--save", "", "--appendonly", "yes", "--appendfsync", "always")
}

// serve runs a program until the row ends, and waits until it listens at addr.
// It says so and reports false if the program is not installed.
func serve(t harness.T, dir, addr string, command ...string) bool {
	if _, err := exec.LookPath(command[0]); err != nil {
		t.Logf("left out a row, because %s is not on PATH", command[0])
		return false
	}
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	harness.DieWithParent(cmd)
	check(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // nginx must be able to stop its workers
		_ = cmd.Wait()
	})
	harness.Eventually(t, fmt.Sprint(command[0], " listens"), func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
	return true
}
