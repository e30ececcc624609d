package budget

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// UnitBytes is the unit whose amounts may be written like 200MB.
const UnitBytes = "bytes"

type byteMultiple struct {
	suffix string
	bytes  int64
}

// byteMultiples is ordered from the largest, so that B is the last suffix tried.
var byteMultiples = []byteMultiple{
	{"TiB", 1 << 40}, {"TB", 1e12}, {"GiB", 1 << 30}, {"GB", 1e9}, {"MiB", 1 << 20}, {"MB", 1e6}, {"KiB", 1 << 10}, {"kB", 1e3}, {"B", 1},
}

// cutByteSuffix returns text without a suffix such as MB, and what that stands for, or 0.
func cutByteSuffix(text string) (number string, bytes int64) {
	text = strings.TrimSpace(text)
	for _, m := range byteMultiples {
		if at := len(text) - len(m.suffix); at > 0 && strings.EqualFold(text[at:], m.suffix) {
			return strings.TrimSpace(text[:at]), m.bytes
		}
	}
	return text, 0
}

// IsByteSize reports whether an amount is written like 200MB.
func IsByteSize(text string) bool {
	_, bytes := cutByteSuffix(text)
	return bytes > 0
}

// ParseAmountIn is ParseAmount for a limit whose unit is known.
func ParseAmountIn(text, unit string) (Amount, error) {
	amount, err := ParseAmount(text)
	if err == nil && IsByteSize(text) && !strings.EqualFold(unit, UnitBytes) {
		return 0, fmt.Errorf("amount %q is a number of bytes, but the limit's unit is not %s", text, UnitBytes)
	}
	return amount, err
}

// Format writes an amount with the limit's unit, for people: "1 request",
// "2.50 USD", "200 MB". Only bytes are ever rounded.
func (l *Limit) Format(a Amount) string {
	if l.Unit == "" && !l.Priced {
		return a.In("requests")
	}
	return a.In(l.Unit)
}

// In is Limit.Format for any unit, or for none.
func (a Amount) In(unit string) string {
	number := a.String()
	switch {
	case a == Unlimited:
		return number
	case strings.EqualFold(unit, UnitBytes) && a >= 1000*One:
		return formatBytes(a.Whole())
	case a == One:
		unit = Singular(unit)
	case unit == "USD" && a%One != 0 && a%(One/10) == 0:
		number += "0"
	}
	whole, _, _ := strings.Cut(number, ".")
	for at := len(whole) - 3; at > 0; at -= 3 {
		number = number[:at] + "," + number[at:]
	}
	return strings.TrimSpace(number + " " + unit)
}

// formatBytes prefers a multiple that is exact in two places, as in the config
// that the amount may come from. Otherwise it rounds to a decimal one.
func formatBytes(n int64) string {
	i := slices.IndexFunc(byteMultiples, func(m byteMultiple) bool {
		return n >= m.bytes && (m.bytes%1000 == 0 || n*100%m.bytes == 0)
	})
	m := byteMultiples[i]
	number := strconv.FormatFloat(float64(n)/float64(m.bytes), 'f', 2, 64)
	return strings.TrimSuffix(strings.TrimRight(number, "0"), ".") + " " + m.suffix
}

// Singular undoes a regular English plural, and leaves short words such as ms alone.
func Singular(unit string) string {
	for _, ending := range [][2]string{{"ies", "y"}, {"ches", "ch"}, {"shes", "sh"}, {"sses", "ss"}, {"xes", "x"}, {"ss", "ss"}, {"us", "us"}, {"s", ""}} {
		if stem, ok := strings.CutSuffix(unit, ending[0]); ok && len(unit) > 3 {
			return stem + ending[1]
		}
	}
	return unit
}
