package budget

import (
	"strings"
	"testing"
	"time"
)

func TestParseWindow(t *testing.T) {
	zone := time.FixedZone("East", 9*3600)
	// Each is the signature, which ledgers keep, and the phrase.
	for text, want := range map[string]string{
		"Day": "day East, per day", "week": "week East, per week", "month": "month East, per month",
		"month from 1": "month East, per month", "Month  from 15": "month from 15 East, per month",
		"ever": "ever UTC, in all", "concurrent": "concurrent UTC, at once", "request": "request UTC, per request",
		"second": "second UTC, per second", "60m": "hour UTC, per hour", "1d": "24h UTC, per 24h", "1.5d12h": "2d UTC, per 2d",
		"1h30m": "90m UTC, per 90m", "1ms": "1ms UTC, per 1ms", "3660d": "3660d UTC, per 3660d",
	} {
		w, err := ParseWindow(text, zone)
		if err != nil || w.Signature()+", "+w.Phrase() != want || w.Zone() != zone {
			t.Errorf("%q gave %+v and %v, want %s", text, w, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "unknown", "1M": "unknown", "year": "unknown", "5": "unknown", "1..d": "unknown", "999999999d": "unknown",
		"999us": "from 1ms", "-1d": "from 1ms", "3661d": "to 3660d",
		"month from": "1 to 31", "month from 0": "1 to 31", "month from 32": "1 to 31", "month from 15th": "1 to 31",
	} {
		if _, err := ParseWindow(text, zone); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", text, err, want)
		}
	}
}

func TestADateIsTheDayInItsZone(t *testing.T) {
	west := time.FixedZone("West", -5*3600)
	date := NewDate(2028, time.February, 29)
	start := date.Start(west)
	if !start.Time().Equal(time.Date(2028, 2, 29, 5, 0, 0, 0, time.UTC)) {
		t.Fatalf("it starts at %s", start.Time())
	}
	if before, at := DateOf(start-1, west).String(), DateOf(start, west).String(); before != "2028-02-28" || at != "2028-02-29" {
		t.Errorf("around its start it is %s and %s", before, at)
	}
}

func TestARealWaitIsReportedBeforeRoomThatIsOnlyHeld(t *testing.T) {
	r := Request{Charges: []Charge{
		{Limit: &Limit{Name: "held"}, Standing: Standing{Verdict: Exhausted, ResetsAt: 900, InFlight: true}},
		{Limit: &Limit{Name: "soon"}, Standing: Standing{Verdict: Exhausted, ResetsAt: 5}},
		{Limit: &Limit{Name: "never"}, Standing: Standing{Verdict: Exhausted}},
	}}
	for _, want := range []string{"never", "soon", "held"} {
		if got := r.Refusal().Limit.Name; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		r.Charges = r.Charges[:len(r.Charges)-1]
	}
}
