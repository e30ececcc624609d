package dashboard

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func count(n int64) string { return humanize.Comma(n) }

// plural writes a number of things, whose name is given in the plural.
func plural(n int, things string) string { return (budget.Amount(n) * budget.One).In(things) }

// quantity writes an amount with its unit, where no unit means requests.
func quantity(a budget.Amount, unit string) string { return a.In(cmp.Or(unit, "requests")) }

// figure is quantity without the unit, for where that stands nearby. A size in bytes keeps its own.
func figure(a budget.Amount, unit string) string {
	text := a.In(unit)
	if budget.IsByteSize(text) {
		return text
	}
	number, _, _ := strings.Cut(text, " ")
	return number
}

func percent(share float64) string { return strconv.FormatFloat(100*share, 'f', 2, 64) + "%" }

// longID finds batch ids, and the hashes of transactions, from which a batch id can be looked up.
var longID = regexp.MustCompile(`([[:xdigit:]]{8})[[:xdigit:]]{32,}`)

// withoutIDs keeps enough of each id to know it again, and too little to use it.
func withoutIDs(text string) string { return longID.ReplaceAllString(text, "$1…") }

var plainWord = regexp.MustCompile(`^[\w.:/-]+$`)

// shellWord quotes text so that a POSIX shell passes it on as it is.
func shellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
