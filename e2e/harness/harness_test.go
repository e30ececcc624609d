package harness

import (
	"math/big"
	"net/http"
	"strings"
	"testing"
)

func TestCaddyOutlivesReloadsAndCrashes(t *testing.T) {
	pool := NewPool(t)
	c := Start(t, Site("reverse_proxy "+pool.Addr))
	if got := c.Acquire("", "medium").Field("depth"); got != "20" {
		t.Errorf("a medium stamp has depth %q", got)
	}
	c.Post(BuyPath, `{"depth":"2_0","duration_hours":4.8e1}`)
	if want := big.NewInt(BeePrice * BlocksPerHour * 48 << 20); pool.Paid().Cmp(want) != 0 {
		t.Errorf("the pool paid %v PLUR, want %v", pool.Paid(), want)
	}
	c.Reload(Site("respond second"))
	if err := c.TryReload(Site("nonsense")); err == nil || !strings.Contains(err.Error(), "nonsense") {
		t.Errorf("a broken reload gave %v", err)
	}
	c.Crash()
	c.Restart()
	if got := c.Get("/"); got.Status != http.StatusOK || got.Body != "second" {
		t.Errorf("after the restarts: %v", got)
	}
	c.WaitLog("SIGTERM")
	if c.Metrics().Sum("caddy_config_last_reload_successful") != 1 {
		t.Error("the metrics report no successful load")
	}
}
