package notify

import (
	"context"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// maxSingles is how many events of one group are told one by one in floodTime.
	maxSingles = 5
	floodTime  = 3600 * budget.Second
	// maxExamples is how many of its events a summary names.
	maxExamples = 3
	// maxRefusals bounds the counters whose recovery is watched.
	maxRefusals = 200
	// causeLife is for how long an event that is not about a counter is not told again.
	causeLife = 7 * 24 * floodTime
	// newLedgerAge is the age past which a ledger is never told as new.
	newLedgerAge = floodTime
)

// update is one attempt to change the record. If another gateway is first, it is thrown away.
type update struct {
	*record
	config *Config
	now    time.Time

	events      []budget.Event // told in this update
	falseAlarms []falseAlarm
	// dropped counts the messages that a queue had no room for.
	dropped int
}

func (u *update) micros() budget.Micros { return budget.MicrosOf(u.now) }

// tell queues an event for each webhook.
func (u *update) tell(e budget.Event) {
	e = defused(e)
	u.events = append(u.events, e)
	for _, w := range u.config.Webhooks {
		u.queue(w).push(messageOf(e, u.now, len(u.events)))
	}
}

func (u *update) queue(w *Webhook) *queue {
	if u.Queues[w.id] == nil {
		u.Queues[w.id] = new(queue)
	}
	return u.Queues[w.id]
}

var processStart = time.Now()

// tellIfLedgerNew is for a ledger without a record. One that is older than this
// process and has been spent from is not new: an earlier version wrote it.
func (u *update) tellIfLedgerNew(ctx context.Context) error {
	var limits []*budget.Limit
	for _, b := range u.config.Budgets {
		limits = append(limits, b.Limits...)
	}
	summary, err := u.config.Store.Summary(ctx, limits)
	age := summary.Now - summary.Created
	upgraded := age > budget.Micros(time.Since(processStart).Microseconds()) &&
		slices.ContainsFunc(summary.Limits, func(l budget.LimitSummary) bool { return l.Spent > 0 })
	if err == nil && age < newLedgerAge && !upgraded {
		u.tell(budget.Event{Name: budget.EventLedgerNew, Text: ledgerNewText})
	}
	return err
}

// apply tells what is new in the piles, and what time has brought. It returns
// the sightings that depend on requests which are still in flight.
func (u *update) apply(ctx context.Context, piles gathered) (undecided gathered, err error) {
	u.endFloods()
	if err := u.tellRecoveries(ctx); err != nil {
		return nil, err
	}
	for _, p := range piles {
		sure, open, err := u.verify(ctx, p.group, latestOfEachKey(p.sightings))
		if err != nil {
			return nil, err
		}
		if u.tellGroup(p.group, sure, p.more && len(sure) > 0); len(open) > 0 {
			undecided = append(undecided, &pile{group: p.group, sightings: open})
		}
	}
	u.prune(u.micros())
	return undecided, nil
}

// peek fills in the standing of charges to one budget.
func (u *update) peek(ctx context.Context, charges []budget.Charge) error {
	if len(charges) == 0 {
		return nil
	}
	return u.config.Store.Peek(ctx, &budget.Request{Budget: charges[0].Limit.Budget, Charges: charges}, budget.Current)
}

// latestOfEachKey leaves out each sighting of a counter that was sighted again later.
func latestOfEachKey(sightings []sighting) (latest []sighting) {
	for i, s := range sightings {
		if s.charge.Limit == nil || !slices.ContainsFunc(sightings[i+1:], func(later sighting) bool { return later.charge.Key == s.charge.Key }) {
			latest = append(latest, s)
		}
	}
	return latest
}

// warnAt returns the use at which a counter is nearly spent. If it was given more
// room after a warning, that is when it has used nearly all of the added room.
func (u *update) warnAt(s *sighting) budget.Amount {
	allowance := s.charge.Standing.Allowance
	if _, before := u.lastWarning(s); before < allowance {
		return before + nearlyAll(allowance-before)
	}
	return nearlyAll(allowance)
}

// verify asks the ledger about sightings that may be due to requests in flight,
// which can be given back. It returns those that hold, and those that are still open.
func (u *update) verify(ctx context.Context, g group, sightings []sighting) (sure, open []sighting, err error) {
	var doubtful []*sighting
	var probes []budget.Charge
	for i := range sightings {
		s := &sightings[i]
		switch probe := s.charge; {
		case probe.Limit == nil, g.Event == budget.EventRefusing && !probe.Standing.InFlight:
			sure = append(sure, *s)
		default:
			if probe.Member = 0; g.Event == budget.EventNearlySpent {
				// This cost fits only while the use is below warnAt.
				probe.Cost = probe.Standing.Allowance - u.warnAt(s) + 1
			}
			doubtful, probes = append(doubtful, s), append(probes, probe)
		}
	}
	err = u.peek(ctx, probes)
	for i, s := range doubtful {
		switch standing := probes[i].Standing; {
		case standing.Verdict == budget.Fits && g.Event == budget.EventNearlySpent:
			u.falseAlarms = append(u.falseAlarms, falseAlarm{g.Event, &s.charge, u.warnAt(s)})
		case standing.Verdict == budget.Fits:
			u.falseAlarms = append(u.falseAlarms, falseAlarm{g.Event, &s.charge, 0})
		case standing.InFlight && !s.charge.Limit.Window.Concurrent():
			open = append(open, *s)
		default:
			if g.Event == budget.EventRefusing || standing.Allowance == s.charge.Standing.Allowance {
				s.charge.Standing = standing
			}
			sure = append(sure, *s)
		}
	}
	return sure, open, err
}

// tellGroup tells the sightings that have not been told: one by one, in a summary
// now, or in the group's next summary.
func (u *update) tellGroup(g group, sightings []sighting, more bool) {
	i := slices.IndexFunc(u.Floods, func(f *flood) bool { return f.Group == g })
	f := &flood{Group: g, Until: u.micros() + floodTime}
	if i >= 0 {
		f = u.Floods[i]
	}
	if f.More {
		return // the next summary covers them, and the record need not grow
	}
	sightings = slices.DeleteFunc(sightings, func(s sighting) bool { return !u.claimSighting(g, &s) })
	if len(sightings) == 0 {
		return
	}
	if i < 0 {
		u.Floods = append(u.Floods, f)
	}
	if f.Singles+len(sightings) <= maxSingles && !more {
		for _, s := range sightings {
			u.tell(s.eventIn(g))
			u.watch(g, &s)
		}
		f.Singles += len(sightings)
		return
	}
	for _, s := range sightings {
		if example := s.example(); len(f.Examples) < maxExamples && !slices.Contains(f.Examples, example) {
			f.Examples = append(f.Examples, example)
		}
	}
	f.Held += len(sightings)
	if f.More = more || f.Held > maxCounted; f.Singles <= maxSingles {
		u.summarise(f)
	}
}

func (u *update) claimSighting(g group, s *sighting) bool {
	if s.charge.Limit == nil {
		return u.claim(digest(g.Event, g.Budget, g.Limit, s.event.Key, s.event.Cause), u.micros(), u.micros()+causeLife)
	}
	c := &s.charge
	if g.Event == budget.EventNearlySpent {
		id, before := u.lastWarning(s)
		if before > 0 && c.Standing.Allowance <= before {
			return false
		}
		u.Told[id], u.Warned[id] = windowEnd(c.Limit.Window, s.at).Seconds(), int64(max(c.Standing.Allowance, 1))
		return true
	}
	if slices.ContainsFunc(u.Refusals, func(r refusal) bool { return r.Group.Budget == g.Budget && r.Group.Limit == g.Limit && r.Key == c.Key }) {
		u.falseAlarms = append(u.falseAlarms, falseAlarm{g.Event, c, 0}) // it has not recovered since it was told
		return false
	}
	// Room that is granted and used up again is a new cause.
	return u.claim(digest(g.Event, g.Budget, g.Limit, c.Key, c.Standing.Allowance), s.at, windowEnd(c.Limit.Window, s.at))
}

func (u *update) summarise(f *flood) {
	u.tell(budget.Event{Name: f.Group.Event, Budget: f.Group.Budget, Limit: f.Group.Limit, Text: summaryText(f)})
	*f = flood{Group: f.Group, Until: u.micros() + floodTime, Singles: maxSingles + 1}
}

// endFloods tells what was held back for an hour.
func (u *update) endFloods() {
	u.Floods = slices.DeleteFunc(u.Floods, func(f *flood) bool {
		if f.Until <= u.micros() && f.Held > 0 {
			u.summarise(f)
		}
		return f.Until <= u.micros()
	})
}

// watch remembers a counter that was told as refusing, to tell when it recovers.
func (u *update) watch(g group, s *sighting) {
	c := &s.charge
	if g.Event != budget.EventRefusing || c.Limit == nil {
		return
	}
	until := windowEnd(c.Limit.Window, s.at)
	if c.Standing.Allowance > 0 {
		until += 24 * floodTime // the window's end may be what frees it
	}
	u.Refusals = append(u.Refusals[max(len(u.Refusals)+1-maxRefusals, 0):], refusal{
		Group: g, Key: c.Key, Revealed: []byte(c.Revealed), Cost: int64(c.Cost), Allowance: int64(c.Standing.Allowance), Until: until,
	})
}

// tellRecoveries tells of the refusing counters that have real room again. One
// slot of a rolling window that is taken again at once is not that.
func (u *update) tellRecoveries(ctx context.Context) error {
	u.Refusals = slices.DeleteFunc(u.Refusals, func(r refusal) bool { return r.Until <= u.micros() })
	if len(u.Refusals) == 0 {
		return nil
	}
	hasher, err := u.config.Store.Hasher(ctx)
	if err != nil {
		return err
	}
	var groups []group
	for _, r := range u.Refusals {
		if !slices.Contains(groups, r.Group) {
			groups = append(groups, r.Group)
		}
	}
	for _, g := range groups {
		// Another gateway's config may have the limit, if this one's has not.
		if l := u.config.limit(g.Budget, g.Limit); l != nil && l.Window.HasCounters() {
			if err := u.tellRecoveriesOf(ctx, g, l, u.config.amounts(l, hasher)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (u *update) tellRecoveriesOf(ctx context.Context, g group, l *budget.Limit, amounts map[string]budget.Amount) error {
	var probes []budget.Charge
	for _, r := range u.Refusals {
		if r.Group == g {
			amount := l.AmountOf(amounts, r.Key, string(r.Revealed))
			_, listed := amounts[r.Key]
			probes = append(probes, budget.Charge{Limit: l, Key: r.Key, Revealed: string(r.Revealed), Amount: amount, Listed: listed, Cost: budget.Amount(r.Cost)})
		}
	}
	if err := u.peek(ctx, probes); err != nil {
		return err
	}
	var recovered []sighting
	u.Refusals = slices.DeleteFunc(u.Refusals, func(r refusal) bool {
		if r.Group != g {
			return false
		}
		c := probes[0]
		probes = probes[1:]
		c.Key, c.Revealed = r.Key, string(r.Revealed) // it may have been judged in the overflow
		if c.Standing.Verdict != budget.Fits || nearlySpent(c.Standing) && c.Standing.Allowance <= budget.Amount(r.Allowance) {
			return false
		}
		recovered = append(recovered, sighting{event: budget.Event{
			Name: budget.EventRecovered, Budget: g.Budget, Limit: g.Limit, Key: c.Key, Text: recoveredText(&c), Cause: digest(r.Until, r.Allowance),
		}})
		return true
	})
	g.Event = budget.EventRecovered
	u.tellGroup(g, recovered, false)
	return nil
}

// nextDue returns when the record next needs a look, if nothing new is seen.
func (u *update) nextDue(undecided bool) time.Time {
	due := u.now.Add(pollEvery)
	if undecided || len(u.Refusals) > 0 {
		due = u.now.Add(recheckEvery)
	}
	for _, w := range u.config.Webhooks {
		if q := u.Queues[w.id]; q != nil && q.NotBefore.After(u.now) && q.NotBefore.Before(due) {
			due = q.NotBefore
		}
	}
	return due
}
