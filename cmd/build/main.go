// Command build makes the Caddy binary that xcaddy.json describes. The file is
// a serialised xcaddy.Builder, which xcaddy itself does not read.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net/url"
	"os"
	"os/exec"
	"os/signal"
	"path"
	"path/filepath"
	"strings"

	"github.com/caddyserver/xcaddy"
)

func main() {
	config := flag.String("config", "xcaddy.json", "the `file` that describes the build")
	output := flag.String("o", "caddy", "the `file` to write")
	flag.Parse()
	if flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := build(*config, *output); err != nil {
		log.Fatal(err)
	}
}

func build(config, output string) error {
	builder, err := readBuilder(config)
	if err != nil {
		return err
	}
	empty, err := os.MkdirTemp("", "empty-proxy-")
	if err != nil {
		return err
	}
	defer os.Remove(empty)
	if err := askFirst(empty); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	return builder.Build(ctx, output)
}

// askFirst puts a directory before the module proxies. Go takes an unpublished
// module from its replacement once a proxy has said "not found", which an empty
// directory does. Some real proxies say 403 instead, and that stops the build.
func askFirst(dir string) error {
	proxies, err := exec.Command("go", "env", "GOPROXY").Output()
	if err != nil {
		return fmt.Errorf("go env: %w", err)
	}
	first := url.URL{Scheme: "file", Path: path.Join("/", filepath.ToSlash(dir))}
	return os.Setenv("GOPROXY", first.String()+","+strings.TrimSpace(string(proxies)))
}

// readBuilder makes local replacements absolute, because xcaddy builds in a
// temporary directory.
func readBuilder(file string) (builder xcaddy.Builder, err error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return builder, err
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&builder); err != nil {
		return builder, fmt.Errorf("%s: %w", file, err)
	}
	dir, err := filepath.Abs(filepath.Dir(file))
	for i, r := range builder.Replacements {
		if strings.HasPrefix(r.New.String(), ".") {
			builder.Replacements[i].New = xcaddy.ReplacementPath(filepath.Join(dir, r.New.String()))
		}
	}
	return builder, err
}
