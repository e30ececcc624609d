package harness

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/big"
	"mime"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
)

// The routes of swarm_connect.
const (
	AcquirePath = "/api/v1/pool/acquire"
	StatusPath  = "/api/v1/pool/status"
	BuyPath     = "/api/v1/stamps/"
)

// ExtendPath returns the route that extends a batch.
func ExtendPath(id string) string { return BuyPath + id + "/extend" }

var (
	sizeDepths = map[string]int{"small": 17, "medium": 20, "large": 22}
	// As in Python, the end of a route also matches before a final newline.
	poolRoute = regexp.MustCompile(`^(?:POST /api/v1/(pool/acquire|stamps/|stamps/for-owner)|PATCH /api/v1/stamps/([^/]+)/extend)\n?$`)
)

// SizeOf returns the name of the size that holds a depth.
func SizeOf(depth int) string {
	for _, size := range []string{"small", "medium", "large"} {
		if depth <= sizeDepths[size] {
			return size
		}
	}
	return "oversize"
}

// Pool stands in for swarm_connect: its pool, and its stamp API. It reads
// requests as loosely as the original, and shares no code with the gateway.
type Pool struct {
	Upstream
	// Bee has the price and the batches. What the stamp API pays is in the
	// pool's record, not in Bee's.
	Bee *Bee

	stock atomic.Pointer[[]int]
}

// NewPool starts a pool that never runs out of any size, and its Bee.
func NewPool(t T) *Pool {
	p := &Pool{Bee: NewBee(t)}
	p.Stock(17, 20, 22)
	p.start(t, p.serve)
	return p
}

// Stock sets the depths that the pool has, in rising order.
func (p *Pool) Stock(depths ...int) { p.stock.Store(&depths) }

func (p *Pool) serve(w http.ResponseWriter, r *http.Request) {
	route := r.Method + " " + r.URL.Path
	if m := poolRoute.FindStringSubmatch(route); m != nil {
		order, err := readOrder(r)
		switch {
		case err != nil:
			p.deliver(w, r, failure(http.StatusUnprocessableEntity, err.Error()))
		case m[1] == "pool/acquire":
			p.deliver(w, r, p.acquire(order))
		default:
			p.deliver(w, r, p.pay(order, m[2]))
		}
		return
	}
	switch strings.TrimSuffix(route, "\n") {
	case "GET " + StatusPath:
		answer{status: http.StatusOK, body: object{
			"enabled": true, "current_levels": object{"17": 1}, "available_stamps": object{"17": []string{BatchID}},
			"total_stamps": 1, "low_reserve_warning": false, "errors": []string{},
		}}.write(w)
	case "GET /api/v1/pool/available":
		answer{status: http.StatusOK, body: []object{{"batch_id": BatchID, "depth": 17}}}.write(w)
	case "POST /api/v1/pool/check", "GET /health", "GET " + BuyPath:
		answer{status: http.StatusOK, body: object{"status": "ok"}}.write(w)
	case "POST " + AcquirePath + "/", "POST /api/v1/stamps":
		failure(http.StatusTemporaryRedirect, "wrong trailing slash").write(w)
	default:
		failure(http.StatusNotFound, "Not Found").write(w)
	}
}

// order is a request's body. What it leaves out is zero or nil.
type order struct {
	sizeDepth            int
	depth, hours, amount *big.Int
}

func readOrder(r *http.Request) (o order, err error) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return o, err
	}
	if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind != "application/json" {
		return o, errors.New("the body is not JSON")
	}
	var members map[string]json.RawMessage // in a map, keys keep their case and the last wins
	if json.Unmarshal(bytes.TrimPrefix(body, []byte("\uFEFF")), &members) != nil || members == nil {
		return o, errors.New("the body is not an object")
	}
	if raw := members["size"]; raw != nil && string(raw) != "null" {
		var size string
		if json.Unmarshal(raw, &size) != nil || sizeDepths[size] == 0 {
			return o, errors.New("size is not small, medium or large")
		}
		o.sizeDepth = sizeDepths[size]
	}
	for name, target := range map[string]**big.Int{"depth": &o.depth, "duration_hours": &o.hours, "amount": &o.amount} {
		if raw := members[name]; raw != nil && string(raw) != "null" {
			if *target = looseInteger(raw); *target == nil {
				return o, fmt.Errorf("%s is not an integer", name)
			}
		}
	}
	return o, nil
}

// looseInteger coerces a JSON value as pydantic does, or returns nil.
func looseInteger(raw json.RawMessage) *big.Int {
	text := string(raw)
	if json.Unmarshal(raw, &text) == nil {
		text = strings.TrimSuffix(strings.ReplaceAll(strings.TrimSpace(text), "_", ""), ".0")
	} else if text == "true" {
		text = "1"
	} else if f, err := strconv.ParseFloat(text, 64); err == nil && strings.ContainsAny(text, ".eE") {
		text = strconv.FormatFloat(f, 'f', -1, 64)
	}
	n, _ := new(big.Int).SetString(text, 10)
	return n
}

func (p *Pool) acquire(o order) answer {
	asked := big.NewInt(int64(max(o.sizeDepth, 17)))
	if o.depth != nil {
		asked = o.depth
	}
	stock := *p.stock.Load()
	i := slices.IndexFunc(stock, func(depth int) bool { return big.NewInt(int64(depth)).Cmp(asked) >= 0 })
	if i < 0 {
		return failure(http.StatusConflict, "the pool has no such stamp")
	}
	return answer{http.StatusOK, object{
		"success": true, "batch_id": BatchID, "depth": stock[i], "size_name": SizeOf(stock[i]),
		"message": "Here is a stand-in stamp.", "fallback_used": int64(stock[i]) != asked.Int64(),
	}, paid("acquire", new(big.Int), stock[i])}
}

// pay buys a batch, or extends the one with that id.
func (p *Pool) pay(o order, id string) answer {
	outside := func(n *big.Int, low int64) bool { return n != nil && n.Cmp(big.NewInt(low)) < 0 }
	badDepth := id == "" && o.depth != nil && (outside(o.depth, 16) || !outside(o.depth, 33))
	if badDepth || outside(o.hours, 24) || outside(o.amount, 1) || o.hours != nil && o.amount != nil {
		return failure(http.StatusUnprocessableEntity, "a member is out of range")
	}
	if o.amount == nil && o.hours == nil {
		o.hours = big.NewInt(25)
	}
	if o.amount == nil {
		o.amount = p.Bee.amountFor(o.hours)
	}
	if id != "" {
		a := p.Bee.change("topup", id, o.amount.String())
		if a.spend != nil {
			a.status, a.spend.Kind = http.StatusOK, "extend"
		}
		return a
	}
	depth := max(o.sizeDepth, 17)
	if o.sizeDepth == 0 && o.depth != nil {
		depth = int(o.depth.Int64())
	}
	if a := p.Bee.buy(o.amount, depth); a.spend != nil {
		return a
	}
	return failure(http.StatusBadGateway, "Bee turned the purchase down")
}
