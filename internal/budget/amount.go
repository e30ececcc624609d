package budget

import (
	"errors"
	"fmt"
	"math"
	"regexp"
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

var minusOne = regexp.MustCompile(`^-1(\.0*)?$`)

// ParseAmount reads the amount of a limit. It takes 200MB for a number of bytes,
// so use ParseAmountIn where the unit is known.
func ParseAmount(text string) (Amount, error) {
	text = strings.TrimSpace(text)
	if text == "" {
		return 0, errors.New("the amount is empty (is an environment variable unset?)")
	}
	if minusOne.MatchString(text) || strings.EqualFold(text, "unlimited") {
		return Unlimited, nil
	}
	number, bytes := cutByteSuffix(text)
	var d apd.Decimal
	if err := parseDecimal(&d, strings.ReplaceAll(number, "_", "")); err != nil {
		return 0, fmt.Errorf("amount %q %w; write it like 20, 0.5, 200MB or unlimited", text, err)
	}
	if bytes > 0 {
		d.Coeff.Mul(&d.Coeff, apd.NewBigInt(bytes))
	}
	amount, exact := roundUp(&d)
	if bytes > 0 && amount != TooMuch {
		return amount - amount%One, nil // 0.1KiB is 102 whole bytes
	}
	switch {
	case amount == TooMuch:
		return 0, fmt.Errorf("amount %q is above the largest, %s; write unlimited for no limit", text, MaxAmount)
	case !exact:
		return 0, fmt.Errorf("amount %q has more than six decimal places", text)
	}
	return amount, nil
}

// Sum is an exact sum of products of decimal numbers. The zero value is empty.
// It does not allocate for integers and short decimals.
type Sum struct {
	total, product apd.Decimal
	open           bool // the product has a factor
}

// Times multiplies the current product by a number. Its error completes a
// sentence about that number.
func (s *Sum) Times(text string) error {
	var factor apd.Decimal
	if err := parseDecimal(&factor, strings.TrimSpace(text)); err != nil {
		return err
	}
	if !s.open {
		s.product.Set(&factor)
		s.open = true
		return nil
	}
	s.product.Coeff.Mul(&s.product.Coeff, &factor.Coeff)
	if s.product.Exponent += factor.Exponent; outOfRange(s.product.Exponent / 10) {
		return errOutOfRange
	}
	return nil
}

// Plus ends the current product, and starts the next.
func (s *Sum) Plus() {
	if s.open {
		// BaseContext does not round, and Times has kept the exponents in its range.
		_, _ = apd.BaseContext.Add(&s.total, &s.total, &s.product)
	}
	s.open = false
}

// Total returns the sum, rounded up to six places, or TooMuch.
func (s *Sum) Total() Amount {
	s.Plus()
	amount, _ := roundUp(&s.total)
	return amount
}

// Product is a Sum of one product. Its error is about the factor whose index it returns.
func Product(factors ...string) (cost Amount, culprit int, err error) {
	var sum Sum
	for i, text := range factors {
		if err := sum.Times(text); err != nil {
			return 0, i, err
		}
	}
	return sum.Total(), 0, nil
}

var errOutOfRange = errors.New("is out of range")

func outOfRange(exponent int32) bool { return exponent > 10*maxDigits || exponent < -10*maxDigits }

func parseDecimal(d *apd.Decimal, text string) error {
	if text == "" {
		return errors.New("is missing")
	}
	if len(text) > maxDigits {
		return fmt.Errorf("is longer than %d characters", maxDigits)
	}
	if digits, exponent, ok := parseShort(text); ok {
		d.SetFinite(digits, exponent)
		return nil
	}
	long, _, err := apd.NewFromString(text)
	switch {
	case err != nil || long.Form != apd.Finite:
		return errors.New("is not a number")
	case long.Sign() < 0:
		return errors.New("is negative")
	case outOfRange(long.Exponent):
		return errOutOfRange
	}
	d.Abs(long) // -0 is 0
	return nil
}

// parseShort reads what most numbers are, digits and perhaps a point, without allocating.
func parseShort(text string) (digits int64, exponent int32, ok bool) {
	whole, fraction, _ := strings.Cut(text, ".")
	if n := len(whole) + len(fraction); n == 0 || n > 18 {
		return 0, 0, false
	}
	for _, part := range [...]string{whole, fraction} {
		for _, c := range []byte(part) {
			if c < '0' || c > '9' {
				return 0, 0, false
			}
			digits = digits*10 + int64(c-'0')
		}
	}
	return digits, -int32(len(fraction)), true
}

func roundUp(d *apd.Decimal) (amount Amount, exact bool) {
	var millionths, whole, fraction apd.Decimal
	millionths.Set(d).Exponent += places
	millionths.Modf(&whole, &fraction)
	for ; whole.Exponent > 0 && whole.Coeff.IsInt64(); whole.Exponent-- {
		var ten apd.BigInt
		whole.Coeff.Mul(&whole.Coeff, ten.SetInt64(10))
	}
	n := whole.Coeff.Int64()
	if !whole.Coeff.IsInt64() || Amount(n) > MaxAmount {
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
