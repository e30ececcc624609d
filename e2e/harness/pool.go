package harness

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"math/big"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// The routes of swarm_connect.
const (
	AcquirePath  = "/api/v1/pool/acquire"
	StatusPath   = "/api/v1/pool/status"
	BuyPath      = "/api/v1/stamps/"
	ForOwnerPath = BuyPath + "for-owner"
	CheckPath    = "/api/v1/pool/check"
	DataPath     = "/api/v1/data/"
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

// PoolSetup is what kind of swarm_connect a Pool is.
type PoolSetup struct {
	// WalletDoor, if set, is the host and port at which the pool buys, and refills
	// after each acquire. What it pays there is in Bee's record, not in its own.
	WalletDoor string
	// Later makes it a later version, which adds 5% to an amount that it works out,
	// passes Bee's 4xx on, and takes payments for acquires and extensions too.
	Later bool
	// Network, if set, turns x402 on. The one payment that it accepts is GoodPayment.
	Network string
}

// GoodPayment is the value of an X-Payment header that a Pool settles.
const GoodPayment = "genuine"

// Pool stands in for swarm_connect: its pool, and its stamp API. It reads
// requests as loosely as the original, and shares no code with the gateway.
type Pool struct {
	Upstream
	// Bee has the price and the batches. Without a wallet door, what the stamp API
	// pays is in the pool's record, not in Bee's.
	Bee *Bee

	state    sync.Mutex
	setup    PoolSetup
	stock    []int
	errors   []string
	owned    []string
	payments int
}

// NewPool starts a pool that never runs out of any size, and its Bee. Every stamp
// that it holds has the id BatchID.
func NewPool(t T) *Pool {
	p := &Pool{Bee: NewBee(t), stock: []int{17, 20, 22}, errors: []string{}}
	p.start(t, p.serve)
	return p
}

func (p *Pool) locked(f func()) {
	p.state.Lock()
	defer p.state.Unlock()
	f()
}

// Set changes what kind of pool it is.
func (p *Pool) Set(setup PoolSetup) { p.locked(func() { p.setup = setup }) }

func (p *Pool) current() (setup PoolSetup) {
	p.locked(func() { setup = p.setup })
	return setup
}

// Stock sets the depths that the pool has, in rising order.
func (p *Pool) Stock(depths ...int) { p.locked(func() { p.stock = depths }) }

// Payments returns how many payments it has settled.
func (p *Pool) Payments() (n int) {
	p.locked(func() { n = p.payments })
	return n
}

// Refill buys a batch for the pool at the wallet door.
func (p *Pool) Refill(depth int) Response {
	return p.maintain(http.MethodPost, fmt.Sprintf("/stamps/%d/%d", p.amountFor(big.NewInt(169)), depth))
}

// TopUp keeps the pool's own batch alive, at the wallet door.
func (p *Pool) TopUp() Response {
	return p.maintain(http.MethodPatch, fmt.Sprintf("/stamps/topup/%s/%d", BatchID, p.amountFor(big.NewInt(168))))
}

// maintain calls the wallet door, and puts the URL of a call that fails in the pool's status.
func (p *Pool) maintain(method, path string) Response {
	r := p.callBee(method, path)
	if r.Status/100 != 2 {
		p.locked(func() {
			p.errors = append(p.errors, fmt.Sprintf("Error '%d' for url 'http://%s%s'", r.Status, p.setup.WalletDoor, path))
		})
	}
	return r
}

func (p *Pool) callBee(method, path string) Response {
	// On a new connection, so that Go never sends it twice.
	return Send(context.Background(), method, "http://"+p.current().WalletDoor+path, "", "Connection: close")
}

func (p *Pool) serve(w http.ResponseWriter, r *http.Request) {
	route := r.Method + " " + r.URL.Path
	if m := poolRoute.FindStringSubmatch(route); m != nil {
		p.deliver(w, r, p.spend(w.Header(), r, m[1], m[2]))
		return
	}
	if size, found := strings.CutPrefix(route, "GET "+DataPath); found { // a file's name is its size
		n, _ := strconv.Atoi(size)
		w.Header().Set("Content-Length", size)
		_, _ = w.Write(make([]byte, n))
		return
	}
	_, _ = io.Copy(io.Discard, r.Body)
	p.tell(strings.TrimSuffix(route, "\n")).write(w)
}

// tell answers a request that spends no BZZ.
func (p *Pool) tell(route string) answer {
	p.state.Lock()
	defer p.state.Unlock()
	var body any
	switch route {
	case "GET " + StatusPath:
		body = object{
			"enabled": true, "current_levels": object{"17": 1}, "available_stamps": object{"17": []string{BatchID}},
			"total_stamps": 1, "low_reserve_warning": false, "errors": p.errors,
		}
	case "GET /api/v1/pool/available":
		body = []object{{"batch_id": BatchID, "depth": 17}}
	case "GET " + BuyPath:
		stamps := []object{{"batchID": BatchID, "accessMode": nil}}
		for _, id := range p.owned {
			stamps = append(stamps, object{"batchID": id, "accessMode": "owned"})
		}
		body = object{"stamps": stamps, "total_count": len(stamps)}
	case "POST " + CheckPath:
		body = object{"errors": p.errors, "topup_debug": []object{{"stamp": BatchID[:16]}}}
	case "GET /health", "POST " + DataPath:
		body = object{"status": "ok"}
	case "POST " + AcquirePath + "/", "POST /api/v1/stamps":
		return failure(http.StatusTemporaryRedirect, "wrong trailing slash")
	default:
		return failure(http.StatusNotFound, "Not Found")
	}
	return answer{status: http.StatusOK, body: body}
}

// spend answers at a spending route, which is empty for the extension of the batch id.
func (p *Pool) spend(header http.Header, r *http.Request, route, id string) answer {
	o, err := readOrder(r)
	if err != nil {
		return failure(http.StatusUnprocessableEntity, err.Error())
	}
	setup, acquires := p.current(), route == "pool/acquire"
	payment, pays := r.Header.Get("X-Payment"), false
	if asks := setup.Network != "" && (setup.Later || route == "stamps/"); asks && r.Header.Get("X-Payment-Mode") != "free" {
		if pays = payment == GoodPayment; pays { // it is settled before Bee is called
			p.locked(func() { p.payments++ })
			header.Set("X-Payment-Response", base64.StdEncoding.EncodeToString(fmt.Appendf(nil, `{"success":true,"network":%q}`, setup.Network)))
		} else if payment != "" || !acquires {
			return failure(http.StatusPaymentRequired, "Payment required.")
		}
	}
	if acquires {
		return p.acquire(o)
	}
	a := p.pay(o, route, id)
	if pays && a.status == http.StatusCreated {
		p.locked(func() { p.owned = append(p.owned, a.body.(object)["batchID"].(string)) })
	}
	return a
}

func (p *Pool) acquire(o order) answer {
	asked := big.NewInt(int64(max(o.sizeDepth, 17)))
	if o.depth != nil {
		asked = o.depth
	}
	var stock []int
	p.locked(func() { stock = p.stock })
	i := slices.IndexFunc(stock, func(depth int) bool { return big.NewInt(int64(depth)).Cmp(asked) >= 0 })
	if i < 0 {
		return failure(http.StatusConflict, "the pool has no such stamp")
	}
	if p.current().WalletDoor != "" {
		p.Refill(stock[i])
	}
	return answer{status: http.StatusOK, spend: paid("acquire", BatchID, new(big.Int), stock[i]), body: object{
		"success": true, "batch_id": BatchID, "depth": stock[i], "size_name": SizeOf(stock[i]),
		"message": "Here is a stand-in stamp.", "fallback_used": int64(stock[i]) != asked.Int64(),
	}}
}

// amountFor returns the amount that the pool pays to keep a batch alive for so many hours.
func (p *Pool) amountFor(hours *big.Int) *big.Int {
	price, minBlocks := p.Bee.terms()
	amount := new(big.Int).Mul(hours, big.NewInt(price*BlocksPerHour))
	if !p.current().Later {
		return amount
	}
	if least := big.NewInt(price * minBlocks); amount.Cmp(least) < 0 {
		amount = least
	}
	return amount.Div(amount.Mul(amount, big.NewInt(105)), big.NewInt(100))
}

// pay buys a batch, or extends the one with that id.
func (p *Pool) pay(o order, route, id string) answer {
	outside := func(n *big.Int, low int64) bool { return n != nil && n.Cmp(big.NewInt(low)) < 0 }
	badDepth := id == "" && o.depth != nil && (outside(o.depth, 16) || !outside(o.depth, 33))
	if badDepth || outside(o.hours, 24) || outside(o.amount, 1) || o.hours != nil && o.amount != nil {
		return failure(http.StatusUnprocessableEntity, "a member is out of range")
	}
	depth := max(o.sizeDepth, 17)
	if o.sizeDepth == 0 && o.depth != nil {
		depth = int(o.depth.Int64())
	}
	if route == "stamps/for-owner" {
		return p.buyForOwner(o.hours, depth)
	}
	if o.amount == nil {
		o.amount = p.amountFor(cmp.Or(o.hours, big.NewInt(25)))
	}
	switch {
	case p.current().WalletDoor != "" && id != "":
		return p.relay(http.StatusOK, p.callBee(http.MethodPatch, fmt.Sprintf("/stamps/topup/%s/%d", id, o.amount)))
	case p.current().WalletDoor != "":
		return p.relay(http.StatusCreated, p.callBee(http.MethodPost, fmt.Sprintf("/stamps/%d/%d", o.amount, depth)))
	case id != "":
		a := p.Bee.change("topup", id, o.amount.String())
		if a.spend != nil {
			a.status, a.spend.Kind = http.StatusOK, "extend"
		}
		return a
	}
	if a := p.Bee.buy(o.amount, depth); a.spend != nil {
		return a
	}
	return beeFailed
}

// buyForOwner pays with the pool's own key, so Bee has no part in it.
func (p *Pool) buyForOwner(hours *big.Int, depth int) answer {
	spend := paid("for-owner", p.Bee.newHash(), p.amountFor(cmp.Or(hours, big.NewInt(24))), depth)
	spend.TxHash = "0x" + p.Bee.newHash()
	return answer{status: http.StatusCreated, body: object{"batchID": spend.Batch, "txHash": spend.TxHash}, spend: spend}
}

var beeFailed = failure(http.StatusBadGateway, "The Bee node may be unavailable.")

// relay turns Bee's answer into the pool's.
func (p *Pool) relay(success int, bee Response) answer {
	switch {
	case bee.Status/100 == 2 && bee.Err == nil:
		return answer{status: success, body: object{"batchID": bee.Field("batchID"), "message": "Done by the stand-in pool."}}
	case bee.Status/100 == 4 && p.current().Later:
		return answer{status: bee.Status, body: object{"detail": "Bee rejected it: " + bee.Field("message")}}
	}
	return beeFailed
}
