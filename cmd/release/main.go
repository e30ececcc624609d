// Command release builds the release archives and their checksums. It runs at
// the root of a checkout.
package main

import (
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

var (
	// documents go into every archive, beside the binary.
	documents = []string{"Caddyfile.example", "CHANGELOG.md", "LICENSE", "README.md", "deploy", "docs"}
	// compiledOnly are the platforms that must compile but have no archive.
	compiledOnly = []string{"darwin/arm64", "windows/amd64"}

	validVersion = regexp.MustCompile(`^[\w.+-]+$`)
)

func main() {
	log.SetFlags(0)
	dir := flag.String("o", "dist", "the `directory` to write to")
	version := flag.String("version", "", "the `version` in the archives' names (default: from git describe)")
	arches := flag.String("arch", "amd64,arm64", "the Linux `architectures`")
	check := flag.Bool("check", false, "write nothing, but check that "+strings.Join(compiledOnly, " and ")+" compile")
	flag.Parse()
	if flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	var err error
	if *check {
		for _, platform := range compiledOnly {
			err = errors.Join(err, compile(platform, os.DevNull))
		}
	} else {
		err = release(*dir, *version, strings.Split(*arches, ","))
	}
	if err != nil {
		log.Fatal(err)
	}
}

func release(dir, version string, arches []string) error {
	for _, document := range documents {
		if _, err := os.Stat(document); err != nil {
			return fmt.Errorf("%w; run this at the root of the checkout", err)
		}
	}
	if version == "" {
		described, err := exec.Command("git", "describe", "--tags", "--always", "--dirty").Output()
		if err != nil {
			return fmt.Errorf("git describe: %w; give -version", err)
		}
		version = strings.TrimSpace(string(described))
	}
	if !validVersion.MatchString(version) {
		return fmt.Errorf("version %q cannot be part of a file name; give -version, like v1.2.0", version)
	}
	scratch, err := os.MkdirTemp("", "caddy-budget-release-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}

	var checksums []byte
	for _, arch := range arches {
		binary, name := filepath.Join(scratch, "caddy"), fmt.Sprintf("caddy-budget_%s_linux_%s", version, arch)
		if err := compile("linux/"+arch, binary); err != nil {
			return err
		}
		packed, err := archive(name, binary)
		if err != nil {
			return err
		}
		name += ".tar.gz"
		if err := os.WriteFile(filepath.Join(dir, name), packed, 0o644); err != nil {
			return err
		}
		checksums = fmt.Appendf(checksums, "%x  %s\n", sha256.Sum256(packed), name)
		log.Printf("wrote %s", filepath.Join(dir, name))
	}
	return os.WriteFile(filepath.Join(dir, "SHA256SUMS"), checksums, 0o644)
}

// compile builds a static binary with the flags that xcaddy uses. It overrides a
// -race in GOFLAGS, which would need cgo.
func compile(platform, output string) error {
	log.Printf("compiling for %s", platform)
	system, arch, _ := strings.Cut(platform, "/")
	cmd := exec.Command("go", "build", "-race=false", "-trimpath", "-ldflags=-w -s", "-tags=nobadger,nomysql,nopgx", "-o", output, "./cmd/caddy")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+system, "GOARCH="+arch)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("compiling for %s: %w", platform, err)
	}
	return nil
}
