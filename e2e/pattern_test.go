package e2e

import (
	"fmt"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestAKeyThatFitsAPatternHasItsAmountEverywhereAndStaysUnderMaxKeys(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, harness.Site(`budget api {
		limit calls 1 per day {
			by {header.X-Key}
			for big-* 3
			max_keys 1
		}
	}
	respond ok`))
	from := func(key string) func() harness.Response {
		return func() harness.Response { return c.Post("/", "", "X-Key: "+key) }
	}
	wantRoom(t, 3, from("big-1"))
	c.Restart()
	hash := c.Admin("GET", "/budget/usage", "").Want(t, 200, "counters.0.allowance", "3", "counters.0.revealed", "").Field("counters.0.key")
	grant := fmt.Sprintf(`{"budget":"api","limit":"calls","key":%q,"amount":1}`, hash)
	c.Admin("POST", "/budget/grant", grant).Want(t, 200, "allowance", "4")
	wantRoom(t, 1, from("big-1"))

	from("big-2")().Want(t, 200)
	c.Admin("GET", "/budget/usage", "").Want(t, 200, "counters.0.key", "(overflow)", "counters.1.key", hash, "counters.2", "")
	wantNoWords(t, c.MustRun("budget", "journal")+c.MustRun("budget", "report", "--csv"), "big-", "\xff", "\uFFFD")
}
