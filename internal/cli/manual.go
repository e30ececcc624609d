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
	"amount": "An amount in the limit's unit, like 5, 0.5 or 200MB",
	"id":     "A name for this grant, such as a payment's id; the same id grants once",
	"action": "Show only the entries with this action, such as outside or grant",
	"from":   "The first day, like 2027-01-01",
	"to":     "The last day, like 2027-01-31",
	"month":  "A whole month, like 2027-01",
	"daily":  "Give each day its own rows",
	"origin": "The request's Origin header",
	"size":   "The size that the request asks for",
	"ip":     "The caller's address",
	"cost":   "The request's cost in limits that have a price or a cost line",
	"since":  "A time (2027-01-02T15:04:05Z), a date (2027-01-02) or a duration (90m, 7d)",
	"top":    "Show only this many, from the largest",
	"count":  "The size of a page",
	"after":  "Go on from the cursor that the page before gave",
	"all":    "Every budget",
}

const keyHelp = `
A key is the limit's "by" values joined by "|", like 'https://app.example|small'.
A shared limit has none. An address or an API key is given in plain, or as the
hash that usage shows; "-" reads it from standard input, out of the shell's history.`

var manual = map[string]manualPage{
	"status": {
		short: "Shows what is wrong, what was spent, and how long the wallet lasts",
		long: `
Shows the top of the dashboard: anything that is wrong, what was spent today and
this month, and the wallet's balance and days left.`,
		answer: func() operator.Answer { return new(operator.Status) },
	},
	"usage": {
		arguments: "[<budget> [<limit>]]",
		short:     "Shows how much of each limit is used",
		long: `
Shows every shared limit, and each key that is in use or has an amount set. The
table has the 20 most used of each limit; --json, --count and --all list them by key.`,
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
Shows each charge, all that went around the gateway, and what operators did, the
latest first. The table has 50 entries unless --count or --all asks for more.
Refusals are not journalled: see history and refusals.`,
		example: "  caddy budget journal wallet --since 7d --all\n  caddy budget journal wallet --action outside",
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
	"report": {
		arguments: "[<budget> [<limit>]]",
		short:     "Shows what each key spent in a month or a range of days",
		long: `
Shows what each key spent, in whole days of the budget's time zone. Without
--month, --from or --to it covers all that the ledger retains. Each day has
10,000 keys of a limit by name, and the rest as (other).`,
		example: "  caddy budget report api --month 2027-01 --csv > january.csv",
		answer:  func() operator.Answer { return new(operator.Report) },
	},
	"refusals": {
		arguments: "[<budget>]",
		short:     "Shows who was refused, and by which limit",
		long: `
Shows the origins and keys that this gateway has refused most, today and
yesterday. The last three columns are the arguments of set.`,
		example: "  caddy budget refusals pool",
		answer:  func() operator.Answer { return new(operator.Refusals) },
		brief:   func(params map[string]string) { params["top"] = cmp.Or(params["top"], "20") },
	},
	"grant": {
		arguments: "<budget> <limit> [<key>] <amount>",
		short:     "Gives one counter more room for now",
		long: `
Gives one counter more room: until its day, week or month ends, for one length
of a rolling window, or for good in a limit "per ever".
` + keyHelp,
		example: "  caddy budget grant pool allowance 'https://app.example|small' 10\n  caddy budget grant wallet daily 0.5",
		answer:  func() operator.Answer { return new(operator.Change) },
	},
	"set": {
		arguments: "<budget> <limit> [<key>] <amount>",
		short:     "Sets one key's amount, or blocks it with 0",
		long: `
Gives one key an amount that wins over the config's, until it is unset. It is
kept in the ledger. 0 blocks the key, and "unlimited" lifts its limit.
` + keyHelp,
		example: "  caddy budget set api monthly acme 50000\n  caddy budget set stamps caller 203.0.113.7 0",
		answer:  func() operator.Answer { return new(operator.Change) },
	},
	"unset": {
		arguments: "<budget> <limit> [<key>]",
		short:     "Returns one key to the config's amount",
		long:      "Undoes set. What the key has used stays.\n" + keyHelp,
		example:   "  caddy budget unset api monthly acme",
		answer:    func() operator.Answer { return new(operator.Change) },
	},
	"reset": {
		arguments: "<budget> <limit> [<key>]",
		short:     "Clears what one counter has used",
		long: `
Clears what one counter has used. Its grants, the journal and the history stay.
Without a key, it frees all keys of a limit that a repair has left used up.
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
		long: `
Lets a paused budget spend again. It also believes claims of payment again, if
it stopped because its upstream served a false one.`,
		answer: func() operator.Answer { return new(operator.Pause) },
	},
	"reconcile": {
		arguments: "[<budget>]",
		short:     "Compares the journal with Bee's own record now",
		long: `
Compares the journal of a bee budget with Bee's batches and balance, as the
gateway does every minute. It shows the balances, the days left, and any new
spending that went around the gateway.`,
		example: "  caddy budget reconcile wallet",
		answer:  func() operator.Answer { return new(operator.Reconciliation) },
	},
	"notify": {
		short:  "Sends a trial message to each webhook",
		long:   "Sends a trial message to each notify URL of the running config, and fails unless all take it.",
		answer: func() operator.Answer { return new(operator.Trial) },
	},
}
