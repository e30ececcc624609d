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

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// order is what a spending request asks for, read as its upstream will read it.
type order struct {
	op operation
	// depth is the batch's. It is 0 until Bee has been asked about batch.
	depth int
	batch string
	// The life that is bought is given as one of amount, in PLUR per chunk, and hours.
	amount, hours *big.Int
	// rate is nil until Bee has been asked.
	rate *rate
}

// read reads the order of a spending route. An error is a refusal, or a clause
// that names the cause to the caller.
func (r route) read(request api.Request) (o order, err error) {
	o.op = r.op
	switch r.op {
	case opBeeBuy:
		if o.amount, err = pathAmount(r.args[0]); err == nil {
			o.depth, err = pathDepth(r.args[1])
		}
	case opBeeTopUp:
		if o.amount, err = pathAmount(r.args[1]); err == nil {
			o.batch, err = batchID(r.args[0])
		}
	case opBeeDilute:
		o.batch, _ = batchID(r.args[0]) // only for the journal: Bee rejects a bad one
		o.depth, err = pathDepth(r.args[1])
	default:
		var body []byte
		if body, err = request.Body.Bytes(); err == nil {
			err = o.readBody(body)
		}
		if err == nil && r.op == opExtend {
			o.batch, err = batchID(r.args[1])
		}
	}
	return o, err
}

// The life that swarm_connect buys if the body names none.
const (
	defaultHours  = 25
	forOwnerHours = 24
)

func (o *order) readBody(body []byte) error {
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
	if o.op != opExtend {
		if err := o.readDepth(size, depth); err != nil || o.op == opAcquire {
			return err
		}
	}
	var err error
	switch {
	case !hours.Null() && !amount.Null():
		return errors.New(`the body has both "duration_hours" and "amount"; give one of them`)
	case !amount.Null() && o.op == opForOwner:
		return errors.New(`a purchase for another owner takes no "amount"; give "duration_hours"`)
	case !amount.Null():
		o.amount, err = positive("amount", amount)
	case !hours.Null():
		o.hours, err = positive("duration_hours", hours)
	case o.op == opForOwner:
		o.hours = big.NewInt(forOwnerHours)
	default:
		o.hours = big.NewInt(defaultHours)
	}
	return err
}

func (o *order) readDepth(size, depth strictjson.Value) error {
	o.depth = minDepth
	if !size.Null() {
		i := slices.Index(sizes[:len(depths)], size.Text())
		if i < 0 {
			return fmt.Errorf(`"size" is %.40s, but must be "small", "medium" or "large"`, []byte(size))
		}
		o.depth = depths[i]
	}
	// Given both, the pool goes by the depth, and a purchase by the size.
	if depth.Null() || o.op != opAcquire && !size.Null() {
		return nil
	}
	n, err := integer("depth", depth)
	if err != nil {
		return err
	}
	tooLow, tooHigh := n.Cmp(big.NewInt(minDepth)) < 0, n.Cmp(big.NewInt(maxDepth)) > 0
	switch {
	case o.op != opAcquire && (tooLow || tooHigh):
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
