package operator_test

import (
	"encoding/csv"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/operator/operatortest"
)

func TestASetAmountWinsAndIsShownUntilItIsUnset(t *testing.T) {
	g := operatortest.New(t).Start()
	const target = `"budget": "pool", "limit": "allowance", "key": "https://app.example|small"`
	for _, unset := range []string{"unset {" + target + "}", "set {" + target + `, "amount": null}`} {
		wantPrinted(t, g, "set {"+target+`, "amount": 0}`, "Blocked")
		wantPrinted(t, g, "usage", "https://app.example|small 0 0 (set) 0")
		wantPrinted(t, g, "limits", "https://app.example|small 0 day UTC set", "https://app.example|small 20 day UTC -")
		wantPrinted(t, g, `explain {"budget": "pool", "origin": "https://app.example"}`, "Refused by limit allowance.", "0 (set)")
		wantPrinted(t, g, unset, "The config's amount applies.", "https://app.example|small 0 20 20")
	}
	wantPrinted(t, g, "set {"+target+`, "amount": 2}`, "Set to 2,")
	if n := g.Spend(g.Pool, 5, app); n != 2 {
		t.Errorf("%d passed an amount of 2", n)
	}
	wantPrinted(t, g, "usage", "2 2 (set) 0 (refusing)")
	wantPrinted(t, g, "set {"+target+`, "amount": "unlimited"}`, "Set to unlimited")
	wantPrinted(t, g, "journal?action=set", "pool set - - unlimited", "pool set - - 2", "pool set - - 0")
}

func TestTheSameIDGrantsOnce(t *testing.T) {
	g := operatortest.New(t)
	g.API.Limits[0].Amount, g.API.Limits[0].Window = 0, budget.EverWindow()
	g.Start()
	const grant = `grant {"budget": "api", "limit": "tokens", "key": "k", "amount": 10, "id": %s}`
	for i, step := range []struct{ id, want string }{
		{`"a"`, "Granted 10 tokens."}, {`"a"`, "was made before"}, {`7`, "20 tokens 20 ever -"}, {`"7"`, "was made before"}, {`null`, "30 tokens"},
	} {
		g.Set(operatortest.Noon.AddDate(i, 0, 0))
		wantPrinted(t, g, fmt.Sprintf(grant, step.id), step.want)
	}
	if _, data := ask(t, g, fmt.Sprintf(grant, `"a"`)); !strings.Contains(data, `"granted":0,"repeated":true`) {
		t.Errorf("a repeat is answered with %s", data)
	}
}

func TestBytesAndTheOtherWindowsAreTypedAndShown(t *testing.T) {
	g := operatortest.New(t)
	g.More = []*budget.Budget{{Name: "files", Limits: []*budget.Limit{
		{Name: "traffic", Amount: 200e6 * budget.One, Unit: budget.UnitBytes, Priced: true, Window: budget.MonthWindow(15, time.UTC)},
		{Name: "open", Amount: 4 * budget.One, Window: budget.ConcurrentWindow()},
	}}}
	g.Start().Spend(g.More[0], 1, call{Price: 1.5e6})
	wantPrinted(t, g, "usage?budget=files", "1.5 MB 200 MB 198.5 MB month from 15 2026-06-15T00:00:00Z", "open - 0 4 4 concurrent -")
	wantPrinted(t, g, `grant {"budget": "files", "limit": "traffic", "amount": "50 mb"}`, "Granted 50 MB.", "250 MB")
	wantPrinted(t, g, `explain {"budget": "files", "cost": "1GiB"}`, "Refused by limit traffic.", "1 GiB too_costly")
	wantPrinted(t, g, `set {"budget": "files", "limit": "open", "amount": 8}`, "8 (set)")
	wantPrinted(t, g, "status", "all budgets 1.5 MB 1.5 MB")
	if _, data := ask(t, g, "report?budget=files"); data != `{"rows":[{"budget":"files","limit":"traffic","key":"","spent":1500000,"unit":"bytes"}]}` {
		t.Errorf("the report is %s", data)
	}
	if _, err := try(g, `grant {"budget": "files", "limit": "open", "amount": 1}`); operator.StatusOf(err) != 400 {
		t.Errorf("a grant to a concurrent limit: %v", err)
	}
}

func TestAReportIsForWholeDaysOfTheLimitsZone(t *testing.T) {
	g := operatortest.New(t)
	g.Wallet.Limits[2].Window = budget.CalendarWindow(budget.Day, time.FixedZone("east", 2*3600))
	lastOfMay := time.Date(2026, time.May, 31, 21, 59, 59, 0, time.UTC)
	g.Set(lastOfMay)
	g.Start()
	for i, at := range []time.Time{lastOfMay, lastOfMay.Add(time.Second), operatortest.Noon} {
		g.Set(at)
		g.Spend(g.Wallet, 1, call{Price: float64(int(1)<<i) / 4})
		g.Spend(g.Wallet, 1, call{Price: 1, Outcome: budget.Refunded})
	}
	for period, want := range map[string]string{
		"": "1.75 BZZ", "month=2026-05": "0.25 BZZ", "month=2026-6": "1.5 BZZ", "from=2026-06-02": "- 1 BZZ", "to=2026-06-01": "0.75 BZZ",
		"from=2026-06-01&to=2026-06-01": "0.5 BZZ", "month=2026-07": "Nothing was spent.", "daily=true": "2026-06-01 wallet daily - 0.5 BZZ",
	} {
		wantPrinted(t, g, "report?budget=wallet&limit=daily&"+period, want)
	}
	for month, warns := range map[string]bool{"2026-03": true, "2026-04": false} {
		if _, data := ask(t, g, "report?month="+month); strings.Contains(data, "before 2026-03-12") != warns {
			t.Errorf("with 90 days retained, the report of %s is %s", month, data)
		}
	}
}

func TestACallersTextStaysTextInASpreadsheet(t *testing.T) {
	g := operatortest.New(t)
	g.API.Limits[0].Reveal = true
	g.Start()
	want := map[string]string{
		`=cmd|'/c calc'!A1`: `'=cmd|'/c calc'!A1`, "+1": "'+1", "-1": "'-1", "@sum(a1)": "'@sum(a1)", "＝1": "'＝1", `"=1"`: `'"=1"`,
		"a;=1+1": "a;'=1+1", "a\x1b=1": `a\x1b=1`, `a,"b"`: `a,"b"`, "a-b@c": "a-b@c",
	}
	hasher, _ := g.Store.Hasher(t.Context())
	byHash := map[string]string{}
	for text, cell := range want {
		g.Spend(g.API, 1, call{Key: text, Price: 1.5})
		byHash[hasher.Hash(text)] = cell
	}
	answer, _ := ask(t, g, "report?budget=api")
	var file strings.Builder
	if err := answer.(*operator.Report).WriteCSV(&file); err != nil {
		t.Fatal(err)
	}
	rows, err := csv.NewReader(strings.NewReader(file.String())).ReadAll()
	if err != nil || len(rows) != 1+len(want) || strings.Join(rows[0], " ") != "budget limit key spent unit revealed" {
		t.Fatalf("%v:\n%s", err, &file)
	}
	for _, row := range rows[1:] {
		if diff := cmp.Diff([]string{"api", "tokens", row[2], "1.5", "tokens", byHash[row[2]]}, row); diff != "" {
			t.Error(diff)
		}
	}
}

func TestTheEntriesOfOneActionArePaged(t *testing.T) {
	g := operatortest.New(t)
	g.Fund(10, 1)
	g.Start()
	for i := range 5 {
		g.GoAround(1, fmt.Sprint(i))
		g.Spend(g.Wallet, 2, call{Price: 0.1})
	}
	for count := 1; count <= 6; count++ {
		var got string
		for page := (&operator.Journal{}); got == "" || page.Next != ""; {
			answer, _ := ask(t, g, fmt.Sprintf("journal?action=outside&count=%d&after=%s", count, page.Next))
			if page = answer.(*operator.Journal); len(page.Entries) > count {
				t.Fatalf("a page of %d has %d entries", count, len(page.Entries))
			}
			for _, e := range page.Entries {
				got += e.Details["batch_id"] + e.Unit
			}
		}
		if got != "4BZZ3BZZ2BZZ1BZZ0BZZ" {
			t.Errorf("pages of %d hold %s", count, got)
		}
	}
}
