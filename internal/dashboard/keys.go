package dashboard

import (
	"strconv"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// keyLists is the page of a search, or of one limit's keys.
type keyLists struct {
	Lists []keyList
}

type keyList struct {
	Limit          *budget.Limit
	Rule           string
	Meters         []meter
	Previous, Next string
}

func (p *page) keyLists(q operator.KeyQuery, lists []operator.KeyList) *keyLists {
	shown := new(keyLists)
	for _, list := range lists {
		l := list.Limit
		pageLink := func(number int) string {
			return p.link(paramBudget, l.Budget, paramLimit, l.Name, paramFind, q.Find, paramPage, strconv.Itoa(number))
		}
		one := keyList{Limit: l, Rule: rule(l, false)}
		for _, counter := range list.Counters {
			one.Meters = append(one.Meters, p.meter(l, counter, time.Time{}))
		}
		switch paged := q.Budget != "" && q.Limit != ""; {
		case list.More && paged:
			one.Next = pageLink(q.Page + 2)
		case list.More:
			one.Next = pageLink(1)
		}
		if q.Page > 0 {
			one.Previous = pageLink(q.Page)
		}
		shown.Lists = append(shown.Lists, one)
	}
	return shown
}

// keyPage is the page of one counter.
type keyPage struct {
	Limit           *budget.Limit
	Name, Key, Rule string
	AllKeys, Older  string
	Meter           meter
	Commands        []command
	Plot            plot
	Refused         []refused
	Entries         []entry
}

type command struct{ Purpose, Text string }

func (p *page) keyPage(r *operator.KeyRecord) *keyPage {
	l := r.Limit
	k := &keyPage{
		Limit: l, Name: r.Label(), Key: r.Key, Rule: rule(l, false), AllKeys: p.link(paramBudget, l.Budget, paramLimit, l.Name),
		Meter: p.meter(l, r.Counter, time.Time{}), Commands: commands(r), Refused: p.refused(r.Refused), Entries: p.entries(r.Entries),
	}
	k.Meter.caller = caller{}
	if r.Next != "" {
		k.Older = p.link(paramBudget, l.Budget, paramLimit, l.Name, paramKey, r.Key, paramAfter, r.Next)
	}
	if k.Plot = dailyPlot(r.Today, l.Unit); l.Priced && l.Unit == "" {
		k.Plot.Unit = l.Name
	}
	for _, day := range r.Days {
		k.Plot.add(int(day.Day-r.Today)+operator.Days-1, operator.Flow{Spent: day.Spent})
	}
	k.Plot.arrange()
	return k
}

// commands names the counter by its stored key, which is never a secret.
func commands(r *operator.KeyRecord) (list []command) {
	add := func(purpose, verb string, more ...string) {
		words := []string{"caddy budget", verb, r.Budget, r.Counter.Limit, shellWord(r.Key)}
		if strings.HasPrefix(r.Key, "-") {
			words[4] = "--key=" + words[4]
		}
		list = append(list, command{purpose, strings.Join(append(words, more...), " ")})
	}
	blocked := r.Set != nil && *r.Set == 0
	if r.Limit.NeedUse() == nil && r.Allowance != budget.Unlimited && !blocked {
		more := r.Allowance
		if more == 0 {
			more = budget.One
		}
		add("Grant it "+r.Limit.Format(more), "grant", more.String())
	}
	if !blocked {
		add("Block it", "set", "0")
	}
	if r.Set != nil {
		add("Return it to the config's amount", "unset")
	}
	if r.Limit.NeedUse() == nil && r.Used > 0 {
		add("Clear what it has used", "reset")
	}
	return list
}
