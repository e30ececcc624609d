package harness

import (
	"fmt"
	"math/big"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
)

const (
	// BeePrice is a new stand-in Bee's price, in PLUR per chunk and block.
	BeePrice = 24000
	// BlocksPerHour turns a price into the amount for one hour.
	BlocksPerHour = 720
)

// Bee stands in for a Bee node. Routes that it does not know answer 200 and are
// listed by Others.
type Bee struct {
	Upstream

	state   sync.Mutex
	price   int64
	depths  map[string]int
	old     bool
	lookups int
	lookup  http.HandlerFunc
	others  []string
}

// NewBee starts a Bee that knows BatchID and asks BeePrice.
func NewBee(t T) *Bee {
	b := &Bee{price: BeePrice, depths: map[string]int{BatchID: 20}}
	b.start(t, b.serve)
	return b
}

func (b *Bee) locked(f func()) {
	b.state.Lock()
	defer b.state.Unlock()
	f()
}

// SetPrice changes the price. A node that is syncing reports 0.
func (b *Bee) SetPrice(price int64) { b.locked(func() { b.price = price }) }

// SetDepth adds or dilutes a batch.
func (b *Bee) SetDepth(id string, depth int) { b.locked(func() { b.depths[id] = depth }) }

// BeOld makes it a node that has GET /batches but no GET /batches/{id}.
func (b *Bee) BeOld() { b.locked(func() { b.old = true }) }

// OnLookup runs f before each look-up of a price or depth is answered. It may
// wait, panic with http.ErrAbortHandler, or answer itself with a Content-Type.
// Nil removes it.
func (b *Bee) OnLookup(f http.HandlerFunc) { b.locked(func() { b.lookup = f }) }

// Lookups returns how often the price or a depth was asked for.
func (b *Bee) Lookups() (n int) {
	b.locked(func() { n = b.lookups })
	return n
}

// Others returns "METHOD /path" of each request to another route.
func (b *Bee) Others() (requests []string) {
	b.locked(func() { requests = append(requests, b.others...) })
	return requests
}

var (
	beeBuy    = regexp.MustCompile(`^POST /stamps/([^/]+)/([^/]+)$`)
	beeChange = regexp.MustCompile(`^PATCH /stamps/(topup|dilute)/([^/]+)/([^/]+)$`)
	beeLookup = regexp.MustCompile(`^GET /(chainstate|batches)(?:/([^/]+))?$`)
)

func (b *Bee) serve(w http.ResponseWriter, r *http.Request) {
	route := r.Method + " " + strings.TrimPrefix(r.URL.Path, "/v1")
	if m := beeBuy.FindStringSubmatch(route); m != nil {
		amount, ok := new(big.Int).SetString(m[1], 10)
		depth, err := strconv.ParseUint(m[2], 10, 8)
		if !ok || err != nil {
			b.deliver(w, r, failure(http.StatusBadRequest, "invalid path params"))
			return
		}
		b.deliver(w, r, b.buy(amount, int(depth)))
	} else if m := beeChange.FindStringSubmatch(route); m != nil {
		b.deliver(w, r, b.change(m[1], strings.ToLower(m[2]), m[3]))
	} else if m := beeLookup.FindStringSubmatch(route); m != nil {
		var before http.HandlerFunc
		b.locked(func() { b.lookups, before = b.lookups+1, b.lookup })
		if before != nil {
			if before(w, r); w.Header().Get("Content-Type") != "" {
				return
			}
		}
		b.look(m[1], strings.ToLower(m[2])).write(w)
	} else {
		b.locked(func() { b.others = append(b.others, r.Method+" "+r.URL.Path) })
		answer{status: http.StatusOK, body: object{"status": "ok"}}.write(w)
	}
}

// amountFor returns the amount that keeps a batch alive for so many hours.
func (b *Bee) amountFor(hours *big.Int) (amount *big.Int) {
	b.locked(func() { amount = new(big.Int).Mul(hours, big.NewInt(b.price*BlocksPerHour)) })
	return amount
}

func (b *Bee) buy(amount *big.Int, depth int) answer {
	if depth < 17 || amount.Cmp(b.amountFor(big.NewInt(24))) <= 0 {
		return failure(http.StatusBadRequest, "invalid depth, or insufficient amount for 24h minimum validity")
	}
	var id string
	b.locked(func() {
		id = fmt.Sprintf("%064x", len(b.depths))
		b.depths[id] = depth
	})
	return answer{http.StatusCreated, object{"batchID": id}, paid("buy", amount, depth)}
}

func (b *Bee) change(kind, id, number string) answer {
	b.state.Lock()
	defer b.state.Unlock()
	n, ok := new(big.Int).SetString(number, 10)
	depth, known := b.depths[id]
	switch {
	case !known:
		return failure(http.StatusNotFound, "issuer does not exist")
	case !ok || n.Sign() <= 0 || kind == "dilute" && (n.BitLen() > 8 || int(n.Int64()) <= depth):
		return failure(http.StatusBadRequest, "invalid path params")
	case kind == "dilute":
		depth, n = int(n.Int64()), new(big.Int)
		b.depths[id] = depth
	}
	return answer{http.StatusAccepted, object{"batchID": id}, paid(kind, n, depth)}
}

func (b *Bee) look(what, id string) answer {
	b.state.Lock()
	defer b.state.Unlock()
	switch depth, known := b.depths[id]; {
	case what == "chainstate":
		return answer{status: http.StatusOK, body: object{"block": 1, "currentPrice": strconv.FormatInt(b.price, 10)}}
	case id == "":
		var batches []object
		for id, depth := range b.depths {
			batches = append(batches, object{"batchID": id, "depth": depth})
		}
		return answer{status: http.StatusOK, body: object{"batches": batches}}
	case b.old:
		return failure(http.StatusNotFound, "Not Found")
	case !known:
		return failure(http.StatusNotFound, "batch not found")
	default:
		return answer{status: http.StatusOK, body: object{"batchID": id, "depth": depth}}
	}
}

func paid(kind string, amount *big.Int, depth int) *Spend {
	return &Spend{Kind: kind, Depth: depth, PLUR: new(big.Int).Lsh(amount, uint(depth))}
}
