package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/xcaddy"
)

func TestTheBuildFileAgreesWithGoMod(t *testing.T) {
	module := func(args ...string) string {
		out, err := exec.Command("go", append([]string{"list", "-m", "-f"}, args...)...).Output()
		if err != nil {
			t.Fatal(err)
		}
		return strings.TrimSpace(string(out))
	}
	if _, err := os.Stat("../../go.mod"); err != nil { // so that go test notices when it changes
		t.Fatal(err)
	}
	builder, err := readBuilder("../../xcaddy.json")
	if err != nil {
		t.Fatal(err)
	}
	if want := module("{{.Version}}", "github.com/caddyserver/caddy/v2"); builder.CaddyVersion != want {
		t.Errorf("xcaddy.json builds Caddy %s, and go.mod has %s", builder.CaddyVersion, want)
	}
	path, dir := module("{{.Path}}"), module("{{.Dir}}")
	if !slices.Contains(builder.Plugins, xcaddy.Dependency{PackagePath: path}) || !slices.Contains(builder.Replacements, xcaddy.NewReplace(path, dir)) {
		t.Errorf("xcaddy.json does not take %s from %s: %+v", path, dir, builder)
	}
}

func TestAMisspelledSettingStopsTheBuild(t *testing.T) {
	path := filepath.Join(t.TempDir(), "xcaddy.json")
	if err := os.WriteFile(path, []byte(`{"plugin": []}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := readBuilder(path); err == nil || !strings.Contains(err.Error(), `"plugin"`) {
		t.Error(err)
	}
}
