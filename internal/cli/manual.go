package cli

import (
	"cmp"

	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// manualPage is how one verb appears on the command line.
type manualPage struct {
	// arguments names the parameters that may be given without a flag, in order.
	arguments            string
	short, long, example string
	// answer returns what to read the route's JSON into.
	answer func() operator.Answer
	// brief, if set, narrows what was left open to what a person can read.
	brief func(params map[string]string)
}

var flagHelp = map[string]string{
	"budget": "The budget's name",
	"limit":  "The limit's name",
	"key":    "The key, in plain or as it is shown; - reads it from standard input",
	"amount": "How much more room to give",
	"origin": "The request's Origin header",
	"size":   "The size that the request asks for",
	"ip":     "The caller's address",
	"cost":   "The request's cost in limits that have a price or a cost line",
	"since":  "A time (2027-01-02T15:04:05Z), a date (2027-01-02) or a duration (90m, 7d)",
	"top":    "Show this many of each limit's most used counters",
	"count":  "The size of a page",
	"after":  "Go on from the cursor that the page before gave",
	"all":    "Every budget",
}

const keyHelp = `
A key is the limit's "by" values joined by "|", like 'https://app.example|small'.
A shared limit has none. An address or an API key is given in plain, or as the
hash that usage shows; "-" reads it from standard input, out of the shell's history.`

var manual = map[string]manualPage{
	"usage": {
		arguments: "[<budget> [<limit>]]",
		short:     "Shows how much of each limit is used",
		long: `
Shows each counter that is in use, and every shared limit. The table has the 20
most used counters of each limit; --json, --count and --all list them by key.`,
		example: "  caddy budget usage pool allowance",
		answer:  func() operator.Answer { return new(operator.Usage) },
		brief: func(params map[string]string) {
			if params["top"]+params["count"]+params["after"] == "" {
				params["top"] = "20"
			}
		},
	},
	"limits": {
		arguments: "[<budget>]",
		short:     "Shows the limits in force in the running process",
		long: `
Shows the limits that the running process enforces. Run it after every change
of config: a limit that is not listed here does nothing.`,
		answer: func() operator.Answer { return new(operator.Limits) },
	},
	"explain": {
		arguments: "<budget>",
		short:     "Shows which counters a request would draw on, and the verdict",
		long: `
Shows which counters a request would draw on, and whether it would be admitted.
It charges nothing. It judges every limit of the budget, also one whose "match"
a real request might not meet. --key is the value of a "by" placeholder.`,
		example: "  caddy budget explain pool --origin https://app.example --size large",
		answer:  func() operator.Answer { return new(operator.Explanation) },
	},
	"journal": {
		arguments: "[<budget>]",
		short:     "Shows who spent what, and what operators did",
		long: `
Shows each charge and each grant, reset, pause and resume, the latest first.
The table has 50 entries unless --count or --all asks for more. Refusals are not
journalled: history counts them.`,
		example: "  caddy budget journal wallet --since 7d --all",
		answer:  func() operator.Answer { return new(operator.Journal) },
		brief:   func(params map[string]string) { params["count"] = cmp.Or(params["count"], "50") },
	},
	"history": {
		arguments: "[<budget>]",
		short:     "Shows what was spent and refused, by hour",
		long: `
Shows what each limit spent and refused in each hour, and under "(requests)" the
requests of the whole budget. The table covers 24 hours unless --since is given.`,
		example: "  caddy budget history wallet --since 2027-01-01",
		answer:  func() operator.Answer { return new(operator.History) },
		brief:   func(params map[string]string) { params["since"] = cmp.Or(params["since"], "24h") },
	},
	"grant": {
		arguments: "<budget> <limit> [<key>] <amount>",
		short:     "Gives one counter more room for now",
		long: `
Gives one counter more room, until its day, week or month ends, or for one
length of a rolling window.
` + keyHelp,
		example: "  caddy budget grant pool allowance 'https://app.example|small' 10\n  caddy budget grant wallet daily 0.5",
		answer:  func() operator.Answer { return new(operator.Change) },
	},
	"reset": {
		arguments: "<budget> <limit> [<key>]",
		short:     "Clears what one counter has used",
		long: `
Clears what one counter has used. Its grants, the journal and the history stay.
` + keyHelp,
		example: "  caddy budget reset pool allowance 'unlisted|small'",
		answer:  func() operator.Answer { return new(operator.Change) },
	},
	"pause": {
		arguments: "<budget>",
		short:     "Stops all spending in a budget",
		long: `
Answers every spending request of a budget with 503 until it is resumed, also
after a restart. Requests that spend nothing still pass.`,
		example: "  caddy budget pause wallet\n  caddy budget pause --all",
		answer:  func() operator.Answer { return new(operator.Pause) },
	},
	"resume": {
		arguments: "<budget>",
		short:     "Lets a paused budget spend again",
		answer:    func() operator.Answer { return new(operator.Pause) },
	},
}
