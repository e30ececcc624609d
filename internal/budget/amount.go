package budget

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/cockroachdb/apd/v3"
)

// Amount is an exact decimal with six places, held as millionths.
type Amount int64

const (
	// One is one unit: a request, a token, a BZZ.
	One Amount = 1_000_000
	// MaxAmount is the largest finite limit.
	MaxAmount = 1_000_000_000_000 * One
	// TooMuch stands for every cost above MaxAmount. No limit admits it.
	TooMuch = MaxAmount + 1
	// Unlimited is the amount of a limit that only counts.
	Unlimited Amount = math.MaxInt64
	// Saturated is where sums stop, so that they never wrap.
	Saturated = Unlimited - 1

	places = 6
	// maxDigits bounds the work that one number from a caller can cause.
	maxDigits = 100
)

// ParseAmount reads the amount of a limit.
func ParseAmount(text string) (Amount, error) {
	text = strings.TrimSpace(text)
	if text == "" {
		return 0, errors.New("the amount is empty (is an environment variable unset?)")
	}
	if text == "-1" || strings.EqualFold(text, "unlimited") {
		return Unlimited, nil
	}
	d, err := parseDecimal(strings.ReplaceAll(text, "_", ""))
	if err != nil {
		return 0, fmt.Errorf("amount %q %w; write it like 20, 0.5 or unlimited", text, err)
	}
	amount, exact := roundUp(d)
	switch {
	case amount == TooMuch:
		return 0, fmt.Errorf("amount %q is above the largest, %s; write unlimited for no limit", text, MaxAmount)
	case !exact:
		return 0, fmt.Errorf("amount %q has more than six decimal places", text)
	}
	return amount, nil
}

// Product multiplies decimal numbers exactly and rounds the result up. Its
// error completes a sentence about the factor whose index it returns.
func Product(factors ...string) (cost Amount, culprit int, err error) {
	product := apd.New(1, 0)
	for i, text := range factors {
		d, err := parseDecimal(strings.TrimSpace(text))
		if err != nil {
			return 0, i, err
		}
		// BaseContext does not round, and only its exponent can overflow.
		if _, err := apd.BaseContext.Mul(product, product, d); err != nil {
			return 0, i, errOutOfRange
		}
	}
	cost, _ = roundUp(product)
	return cost, 0, nil
}

var errOutOfRange = errors.New("is out of range")

func parseDecimal(text string) (*apd.Decimal, error) {
	if text == "" {
		return nil, errors.New("is missing")
	}
	if len(text) > maxDigits {
		return nil, fmt.Errorf("is longer than %d characters", maxDigits)
	}
	d, _, err := apd.NewFromString(text)
	switch {
	case err != nil || d.Form != apd.Finite:
		return nil, errors.New("is not a number")
	case d.Sign() < 0:
		return nil, errors.New("is negative")
	case d.Exponent > 10*maxDigits || d.Exponent < -10*maxDigits:
		return nil, errOutOfRange
	}
	return d, nil
}

func roundUp(d *apd.Decimal) (amount Amount, exact bool) {
	d.Exponent += places
	var whole, fraction apd.Decimal
	d.Modf(&whole, &fraction)
	n, err := whole.Int64()
	if err != nil || Amount(n) > MaxAmount {
		return TooMuch, false
	}
	if fraction.IsZero() {
		return Amount(n), true
	}
	return Amount(n) + 1, false
}

// Plus adds two amounts that are not negative, and stops at Saturated.
func (a Amount) Plus(b Amount) Amount {
	if a > Saturated-b {
		return Saturated
	}
	return a + b
}

// Minus takes b from a, down to zero. A saturated sum has lost count, so it stays.
func (a Amount) Minus(b Amount) Amount {
	if a >= Saturated {
		return a
	}
	return max(a-b, 0)
}

// Times multiplies a cost by a count above zero, and stops at TooMuch.
func (a Amount) Times(n int64) Amount {
	if a > MaxAmount/Amount(n) {
		return TooMuch
	}
	return a * Amount(n)
}

// Whole returns the number of whole units.
func (a Amount) Whole() int64 { return int64(a / One) }

// Float returns the nearest float, with Unlimited as infinity.
func (a Amount) Float() float64 {
	if a == Unlimited {
		return math.Inf(1)
	}
	return float64(a) / float64(One)
}

func (a Amount) String() string {
	switch {
	case a == Unlimited:
		return "unlimited"
	case a%One == 0:
		return strconv.FormatInt(a.Whole(), 10)
	}
	return strings.TrimRight(apd.New(int64(a), -places).Text('f'), "0")
}

// MarshalJSON writes a number, with -1 for Unlimited.
func (a Amount) MarshalJSON() ([]byte, error) {
	if a == Unlimited {
		return []byte("-1"), nil
	}
	return []byte(a.String()), nil
}

// UnmarshalJSON reads what ParseAmount does, as a number or a string.
func (a *Amount) UnmarshalJSON(data []byte) (err error) {
	*a, err = ParseAmount(strings.Trim(string(data), `"`))
	return err
}
