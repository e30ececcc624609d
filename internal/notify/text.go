package notify

import (
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

const (
	// maxText keeps a message under Discord's 2,000 characters.
	maxText   = 1900
	maxQuoted = 200
)

var (
	// markup replaces what could end a code span, or format where one is not
	// understood, with its full-width form. The star of a wildcard origin stays.
	markup = strings.NewReplacer("://*.", "://*.", "`", "｀", "*", "＊", "~", "～", "[", "［", "]", "］", `\`, "＼", "__", "＿＿", "||", "｜｜")
	// mentions does so for what pings, or starts one of Slack's control sequences.
	mentions = strings.NewReplacer("@", "＠", "<", "＜", ">", "＞", "&", "＆")
	// batchID is enough to use a stamp, so only its start is shown.
	batchID = regexp.MustCompile(`([0-9a-fA-F]{8})[0-9a-fA-F]{56,}`)
)

// Quote makes a caller's text safe within an event's: Slack, Mattermost and
// Discord all show it as it is, on one line.
func Quote(text string) string {
	return "`" + markup.Replace(budget.Clip(budget.Printable(shortenIDs(text)), maxQuoted)) + "`"
}

func shortenIDs(text string) string { return batchID.ReplaceAllString(text, "$1…") }

// defused is the last step for every event, whoever wrote it.
func defused(e budget.Event) budget.Event {
	e.Key, e.Text = shortenIDs(e.Key), budget.Clip(mentions.Replace(shortenIDs(e.Text)), maxText)
	return e
}

// caller names the key of a charge. A credential stays a hash even under reveal,
// because a chat has more readers than the ledger.
func caller(c *budget.Charge) string {
	if c.Limit.Keeps(budget.ByAuthorization) {
		return Quote(c.Limit.CallerName(c.Key, ""))
	}
	return Quote(c.Limit.CallerName(c.Key, c.Revealed))
}

// counter names a counter at the start of a sentence.
func counter(c *budget.Charge) string {
	name := fmt.Sprintf("Limit %s of budget %s", c.Limit.Name, c.Limit.Budget)
	if c.Limit.Shared() {
		return name
	}
	return name + ", for " + caller(c) + ","
}

func use(c *budget.Charge) string {
	l, s := c.Limit, c.Standing
	return fmt.Sprintf("%s used of %s %s", l.Format(s.Used), l.Format(s.Allowance), l.Window.Phrase())
}

// plainKey matches the keys that can stand between single quotes in a code span.
var plainKey = regexp.MustCompile(`^(\w+://\*\.)?[\w.:/|()-]+$`)

// remedy says how to give a counter more room.
func remedy(c *budget.Charge) string {
	verb, key := "grant", ""
	if c.Limit.Window.Concurrent() {
		verb = "set"
	}
	if plainKey.MatchString(c.Key) {
		key = " '" + c.Key + "'"
	} else if !c.Limit.Shared() {
		key = " KEY"
	}
	return fmt.Sprintf("To allow more: `caddy budget %s %s %s%s AMOUNT`", verb, c.Limit.Budget, c.Limit.Name, key)
}

func (s *sighting) eventIn(g group) budget.Event {
	c := &s.charge
	if c.Limit == nil {
		return s.event
	}
	var text string
	switch standing := c.Standing; {
	case g.Event == budget.EventNearlySpent && c.Limit.Shadow:
		text = fmt.Sprintf("%s is nearly spent: %s. It is in shadow, so it will refuse nothing.", counter(c), use(c))
	case g.Event == budget.EventNearlySpent:
		text = fmt.Sprintf("%s is nearly spent: %s. %s", counter(c), use(c), remedy(c))
	case standing.Lost:
		text = fmt.Sprintf("%s is refusing requests, because a repair of the ledger may have lost some of its use. To free it: `caddy budget reset %s %s`", counter(c), g.Budget, g.Limit)
	case standing.Allowance == 0:
		text = fmt.Sprintf("%s is refusing requests, because its amount is 0. %s", counter(c), remedy(c))
	case standing.ResetsAt == 0 || standing.InFlight:
		text = fmt.Sprintf("%s is refusing requests: %s. %s", counter(c), use(c), remedy(c))
	default:
		until := (standing.ResetsAt + 60*budget.Second - 1).Time().In(c.Limit.Window.Zone()).Format("2 Jan 2006 15:04 MST")
		text = fmt.Sprintf("%s is refusing requests until %s: %s. %s", counter(c), until, use(c), remedy(c))
	}
	return budget.Event{Name: g.Event, Budget: g.Budget, Limit: g.Limit, Key: c.Key, Text: text}
}

// example is how a summary mentions the sighting.
func (s *sighting) example() string {
	if s.charge.Limit == nil {
		return s.event.Text
	}
	return caller(&s.charge)
}

func summaryText(f *flood) string {
	g, count, noun := f.Group, fmt.Sprint(f.Held), "callers"
	if f.More {
		count = fmt.Sprint("more than ", min(f.Held, maxCounted))
	} else if f.Held == 1 {
		noun = "caller"
	}
	const rest = "Any more come in one summary an hour."
	who := fmt.Sprintf("%s %s, such as %s", count, noun, strings.Join(f.Examples, ", "))
	switch see := fmt.Sprintf("See `caddy budget usage %s %s`.", g.Budget, g.Limit); g.Event {
	case budget.EventNearlySpent:
		return fmt.Sprintf("Limit %s of budget %s is nearly spent for %s. %s %s", g.Limit, g.Budget, who, see, rest)
	case budget.EventRefusing:
		return fmt.Sprintf("Limit %s of budget %s has refused %s. %s %s", g.Limit, g.Budget, who, see, rest)
	}
	return fmt.Sprintf("Budget %s has had events like these, %s in all. %s\n%s", g.Budget, count, rest, strings.Join(f.Examples, "\n"))
}

func recoveredText(c *budget.Charge) string {
	return fmt.Sprintf("%s admits requests again: %s.", counter(c), use(c))
}

func uncertainText(r *budget.Request, status int) string {
	from, outcome := "", "got no complete answer"
	if r.Origin != "" {
		from = " from " + Quote(origin.Name(r.Origin))
	}
	if status != 0 {
		outcome = fmt.Sprint("ended with status ", status)
	}
	return fmt.Sprintf("A request%s to budget %s %s. %s", from, r.Budget, outcome, staysCharged(r.Budget))
}

func crashText(budgetName string) string {
	return fmt.Sprintf("A gateway stopped while budget %s was spending. %s", budgetName, staysCharged(budgetName))
}

func staysCharged(budgetName string) string {
	return fmt.Sprintf("The upstream may have acted, so the charge stays, as uncertain. Compare `caddy budget journal %s` with the upstream's own record.", budgetName)
}

const ledgerNewText = "caddy-budget has started with a new, empty ledger. If this is its first start, all is well. " +
	"If not, the old ledger is lost and every limit has been refilled: run `caddy budget pause --all`, and restore a backup."

func gateway() string {
	host, _ := os.Hostname() // the message is worth sending without it
	return "gateway " + Quote(host)
}

func storeDownText(cause error) string {
	return fmt.Sprintf("The %s cannot use its ledger, so it refuses all spending with 503. It recovers by itself once the disk or the server does. The error: %s",
		gateway(), Quote(cause.Error()))
}

func storeBackText() string {
	return fmt.Sprintf("The %s can use its ledger again.", gateway())
}

func trialText() string {
	return fmt.Sprintf("This is a trial from the caddy-budget %s. Its notifications will arrive here.", gateway())
}
