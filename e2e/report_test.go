//go:build unix

package e2e

import (
	"encoding/csv"
	"flag"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

var reportCharges = flag.Int("report.charges", 6000, "how many charges a report is checked on; two million pass the journal's cap")

func TestTheReportEqualsTheUpstreamsOwnRecord(t *testing.T) {
	t.Parallel()
	const keys = 1000
	for name, store := range map[string]func(*testing.T) string{
		"file":   func(*testing.T) string { return "" },
		"valkey": func(t *testing.T) string { return fleetStore(valkeytest.Start(t).URL()) },
	} {
		t.Run(name, func(t *testing.T) {
			var mu sync.Mutex
			billed := map[string]int{}
			// The upstream bills what it says that a call cost, and rejects every seventh for nothing.
			upstream := harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
				n, _ := strconv.Atoi(r.URL.Query().Get("n"))
				if n%7 == 0 {
					w.WriteHeader(http.StatusBadRequest)
					return
				}
				mu.Lock()
				defer mu.Unlock()
				billed[r.Header.Get("Customer")] += n % 11
				w.Header().Set("Cost", fmt.Sprint(n%11))
			})
			c := fleetStart(t, 1, harness.Site(`budget /busy busy {
				limit credit 1000000000 cents per month {
					by {header.Customer}
					reveal
					cost 10
					settle {budget.response.header.Cost}
				}
			}
			budget /quiet quiet {
				ceiling 100
			}
			respond /quiet ok
			reverse_proxy `+upstream, store(t)))[0]
			first := time.Now().UTC().Format(time.DateOnly)
			repeat(t, 5, 200, func(int) harness.Response { return c.Get("/quiet") })
			for range 2 {
				repeat(t, *reportCharges/2, 200, func(n int) harness.Response {
					r := c.Get(fmt.Sprint("/busy?n=", n), fmt.Sprint("Customer: c", n%keys))
					if n%7 == 0 && r.Status == http.StatusBadRequest {
						r.Status = http.StatusOK
					}
					return r
				})
				c.Restart()
				fleetAwait(t, c)
			}

			rows, err := csv.NewReader(strings.NewReader(c.MustRun("budget", "report", "busy", "--csv", "--from", first))).ReadAll()
			if err != nil {
				t.Fatal(err)
			}
			reported := map[string]int{}
			for _, row := range rows[1:] {
				reported[row[5]], _ = strconv.Atoi(row[3])
			}
			if diff := cmp.Diff(billed, reported); diff != "" || len(billed) != keys {
				t.Errorf("the bills of %d keys, against the report: %.2000s", len(billed), diff)
			}
			operatorJSON(c, "journal", "quiet").Want(t, 200, "entries.4.outcome", "kept", "entries.5", "")
			c.Admin("GET", "/budget/report?budget=quiet&limit=ceiling&from="+first+"&to=2999-01-01", "").
				Want(t, 200, "rows.0", `{"budget":"quiet","limit":"ceiling","key":"","spent":5}`, "rows.1", "")
		})
	}
}
