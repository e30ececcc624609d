package swarm

import (
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// Order is a spending request, read as its upstream will read it.
type Order struct {
	op Op
	// depth is the batch's. It is 0 until Bee has been asked about batch.
	depth int
	batch string
	// The life that is bought is given as one of amount, in PLUR per chunk, and hours.
	amount, hours *big.Int
	// price is in PLUR per chunk and block. It is nil until Bee has been asked.
	price *big.Int
}

// NeedsBody reports whether the order is in the request's body.
func (r Route) NeedsBody() bool { return r.Op == Acquire || r.Op == Buy || r.Op == Extend }

// Read reads the order of a spending route. An error is a clause that names the
// cause to the caller.
func (r Route) Read(body []byte) (o Order, err error) {
	o.op = r.Op
	switch r.Op {
	case BeeBuy:
		if o.amount, err = pathAmount(r.args[0]); err == nil {
			o.depth, err = pathDepth(r.args[1])
		}
	case BeeTopUp:
		if o.amount, err = pathAmount(r.args[1]); err == nil {
			o.batch, err = batchID(r.args[0])
		}
	case BeeDilute:
		o.depth, err = pathDepth(r.args[1])
	case Extend:
		if err = o.readBody(body); err == nil {
			o.batch, err = batchID(r.args[1])
		}
	default:
		err = o.readBody(body)
	}
	return o, err
}

const defaultHours = 25

func (o *Order) readBody(body []byte) error {
	var size, depth, hours, amount strictjson.Value
	if err := strictjson.ParseObject(body, func(name []byte, value strictjson.Value) {
		switch string(name) {
		case "size":
			size = value
		case "depth":
			depth = value
		case "duration_hours":
			hours = value
		case "amount":
			amount = value
		}
	}); err != nil {
		return err
	}
	if o.op != Extend {
		if err := o.readDepth(size, depth); err != nil || o.op == Acquire {
			return err
		}
	}
	var err error
	switch {
	case !hours.Null() && !amount.Null():
		return errors.New(`the body has both "duration_hours" and "amount"; give one of them`)
	case !amount.Null():
		o.amount, err = positive("amount", amount)
	case !hours.Null():
		o.hours, err = positive("duration_hours", hours)
	default:
		o.hours = big.NewInt(defaultHours)
	}
	return err
}

func (o *Order) readDepth(size, depth strictjson.Value) error {
	o.depth = minDepth
	if !size.Null() {
		i := slices.Index(Sizes[:len(depths)], size.Text())
		if i < 0 {
			return fmt.Errorf(`"size" is %.40s, but must be "small", "medium" or "large"`, []byte(size))
		}
		o.depth = depths[i]
	}
	// Given both, the pool goes by the depth, and a purchase by the size.
	if depth.Null() || o.op == Buy && !size.Null() {
		return nil
	}
	n, err := integer("depth", depth)
	if err != nil {
		return err
	}
	tooLow, tooHigh := n.Cmp(big.NewInt(minDepth)) < 0, n.Cmp(big.NewInt(maxDepth)) > 0
	switch {
	case o.op == Buy && (tooLow || tooHigh):
		return fmt.Errorf(`"depth" is %.40s, but Bee sells only depths from %d to %d`, []byte(depth), minDepth, maxDepth)
	case tooLow:
		o.depth = minDepth
	case tooHigh:
		o.depth = maxDepth
	default:
		o.depth = int(n.Int64())
	}
	return nil
}

// quotedInteger is the text that the upstream takes for an integer.
var quotedInteger = regexp.MustCompile(`^([+-]?[0-9]+(?:_[0-9]+)*)(?:\.0+)?$`)

// integer reads a member as swarm_connect does: an integer exactly, and any
// other number by way of the nearest float.
func integer(name string, v strictjson.Value) (*big.Int, error) {
	text := v.Text()
	if v.Quoted() {
		if parts := quotedInteger.FindStringSubmatch(strings.TrimSpace(text)); parts != nil {
			text = strings.ReplaceAll(parts[1], "_", "")
		}
	}
	if n, ok := decimal(text); ok {
		return n, nil
	}
	if f, err := strconv.ParseFloat(text, 64); !v.Quoted() && err == nil && f == math.Trunc(f) {
		n, _ := big.NewFloat(f).Int(nil)
		return n, nil
	}
	return nil, fmt.Errorf("%q is %.40s, but must be a whole number", name, []byte(v))
}

func positive(name string, v strictjson.Value) (*big.Int, error) {
	n, err := integer(name, v)
	if err == nil && n.Sign() <= 0 {
		return nil, fmt.Errorf("%q is %.40s, but must be above 0", name, []byte(v))
	}
	return n, err
}

// decimal reads a signed integer in base 10. A very long one is cut to a length
// that is still beyond every limit, so that reading it takes no time.
func decimal(text string) (*big.Int, bool) {
	const beyondEveryLimit = 80
	sign, digits := "", text
	if strings.HasPrefix(text, "-") || strings.HasPrefix(text, "+") {
		sign, digits = text[:1], text[1:]
	}
	if digits == "" || strings.Trim(digits, "0123456789") != "" {
		return nil, false
	}
	digits = strings.TrimLeft(digits, "0")
	return new(big.Int).SetString(sign+"0"+digits[:min(len(digits), beyondEveryLimit)], 10)
}

func pathAmount(text string) (*big.Int, error) {
	if n, ok := decimal(text); ok && n.Sign() > 0 {
		return n, nil
	}
	return nil, fmt.Errorf("the amount in the path is %.40q, but must be a whole number above 0", text)
}

func pathDepth(text string) (int, error) {
	depth, err := strconv.ParseUint(text, 10, 8)
	if err != nil || depth == 0 {
		return 0, fmt.Errorf("the depth in the path is %.40q, but must be a whole number from %d to %d", text, minDepth, maxDepth)
	}
	return int(depth), nil
}

func batchID(text string) (string, error) {
	id, err := hex.DecodeString(text)
	if err != nil || len(id) != 32 {
		return "", fmt.Errorf("the batch id in the path is %.70q, but must be 64 hexadecimal digits", text)
	}
	return hex.EncodeToString(id), nil
}

// Size returns the order's size, which is empty while its depth is not known.
func (o *Order) Size() string {
	if o.depth == 0 {
		return ""
	}
	return SizeOf(o.depth)
}

// Upgrade reads the pool's answer to the order. If the batch is of a larger size
// than was asked for, it returns that size, and how many of the smaller it is worth.
func (o *Order) Upgrade(answer []byte) (size string, worth int64, err error) {
	var value strictjson.Value
	if err := strictjson.ParseObject(answer, func(name []byte, v strictjson.Value) {
		if string(name) == "depth" {
			value = v
		}
	}); err != nil {
		return "", 0, err
	}
	depth, err := strconv.Atoi(value.Text())
	if err != nil {
		served := Order{op: Acquire}
		if value.Null() || served.readDepth(nil, value) != nil {
			return "", 0, errors.New(`the body has no whole number in "depth"`)
		}
		depth = served.depth
	}
	if depth < o.depth || SizeOf(depth) == o.Size() {
		return "", 0, nil
	}
	return SizeOf(depth), 1 << min(nominal(depth)-nominal(o.depth), 62), nil
}
