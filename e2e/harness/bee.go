package harness

import (
	"crypto/sha256"
	"fmt"
	"math/big"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
)

const (
	// BeePrice is a new stand-in Bee's price, in PLUR per chunk and block.
	BeePrice = 24000
	// BlocksPerHour turns a price into the amount for one hour.
	BlocksPerHour = 720
	// BeeFunds is the BZZ in a new stand-in Bee's wallet. It never refuses for lack of them.
	BeeFunds = 1000
)

// Bee stands in for a Bee node. Routes that it does not know answer 200 and are
// listed by Others.
type Bee struct {
	Upstream

	oneAtATime, busy atomic.Bool
	made             atomic.Int64 // numbers the batches and transactions

	state     sync.Mutex
	price     int64
	minBlocks int64
	balance   *big.Int
	batches   map[string]*batch
	old       bool
	syncing   bool
	lookups   int
	lookup    http.HandlerFunc
	others    []string
}

type batch struct {
	depth int
	// amount is all that was ever paid for each chunk.
	amount *big.Int
}

// NewBee starts a Bee that knows BatchID and asks BeePrice.
func NewBee(t T) *Bee {
	b := &Bee{
		price: BeePrice, minBlocks: 24 * BlocksPerHour, batches: map[string]*batch{},
		balance: new(big.Int).Mul(big.NewInt(BeeFunds), big.NewInt(1e16)),
	}
	b.SetDepth(BatchID, 20)
	b.start(t, b.serve)
	return b
}

func (b *Bee) locked(f func()) {
	b.state.Lock()
	defer b.state.Unlock()
	f()
}

// SetPrice changes the price.
func (b *Bee) SetPrice(price int64) { b.locked(func() { b.price = price }) }

// SetMinimumHours changes the life that a new batch must exceed, which is 24 hours at first.
func (b *Bee) SetMinimumHours(hours int64) { b.locked(func() { b.minBlocks = hours * BlocksPerHour }) }

// SetSyncing makes it a node that has no price, and answers 503 about its stamps and wallet.
func (b *Bee) SetSyncing(syncing bool) { b.locked(func() { b.syncing = syncing }) }

// SetDepth adds or dilutes a batch, at no cost.
func (b *Bee) SetDepth(id string, depth int) {
	b.locked(func() {
		if b.batches[id] == nil {
			b.batches[id] = &batch{amount: big.NewInt(1e9)}
		}
		b.batches[id].depth = depth
	})
}

// Expire removes a batch.
func (b *Bee) Expire(id string) { b.locked(func() { delete(b.batches, id) }) }

// Deposit adds PLUR to the wallet, or takes them out if negative.
func (b *Bee) Deposit(plur *big.Int) { b.locked(func() { b.balance.Add(b.balance, plur) }) }

// Balance returns the PLUR in the wallet.
func (b *Bee) Balance() (plur *big.Int) {
	b.locked(func() { plur = new(big.Int).Set(b.balance) })
	return plur
}

// BeOld makes it a node that has GET /batches but no GET /batches/{id}, and does
// not tell its minimum validity.
func (b *Bee) BeOld() { b.locked(func() { b.old = true }) }

// OneAtATime makes it answer 429 to a spending request while it serves another, as the real one does.
func (b *Bee) OneAtATime() { b.oneAtATime.Store(true) }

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
	beeSpend  = regexp.MustCompile(`^(?:POST /stamps|PATCH /stamps/(topup|dilute))/([^/]+)/([^/]+)$`)
	beeLookup = regexp.MustCompile(`^GET /(chainstate|batches)(?:/([^/]+))?$`)
)

func (b *Bee) serve(w http.ResponseWriter, r *http.Request) {
	route := r.Method + " " + strings.TrimPrefix(r.URL.Path, "/v1")
	if m := beeSpend.FindStringSubmatch(route); m != nil {
		b.serveSpend(w, r, m[1], m[2], m[3])
	} else if m := beeLookup.FindStringSubmatch(route); m != nil {
		var before http.HandlerFunc
		b.locked(func() { b.lookups, before = b.lookups+1, b.lookup })
		if before != nil {
			if before(w, r); w.Header().Get("Content-Type") != "" {
				return
			}
		}
		b.look(m[1], strings.ToLower(m[2])).write(w)
	} else if route == "GET /stamps" || route == "GET /wallet" {
		b.look(strings.TrimPrefix(route, "GET /"), "").write(w)
	} else {
		b.locked(func() { b.others = append(b.others, r.Method+" "+r.URL.Path) })
		answer{status: http.StatusOK, body: object{"status": "ok"}}.write(w)
	}
}

func (b *Bee) serveSpend(w http.ResponseWriter, r *http.Request, kind, first, second string) {
	if b.oneAtATime.Load() {
		if b.busy.Swap(true) {
			failure(http.StatusTooManyRequests, "simultaneous on-chain operations not supported").write(w)
			return
		}
		defer b.busy.Store(false)
	}
	if kind != "" {
		b.deliver(w, r, b.change(kind, strings.ToLower(first), second))
		return
	}
	amount, ok := new(big.Int).SetString(first, 10)
	if depth, err := strconv.ParseUint(second, 10, 8); ok && err == nil {
		b.deliver(w, r, b.buy(amount, int(depth)))
	} else {
		b.deliver(w, r, failure(http.StatusBadRequest, "invalid path params"))
	}
}

// terms returns the price, and the blocks that a new batch must outlast.
func (b *Bee) terms() (price, minBlocks int64) {
	b.locked(func() { price, minBlocks = b.price, b.minBlocks })
	return price, minBlocks
}

func (b *Bee) newHash() string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, b.made.Add(1))))
}

var beeSyncing = failure(http.StatusServiceUnavailable, "syncing in progress")

func (b *Bee) buy(amount *big.Int, depth int) answer {
	b.state.Lock()
	defer b.state.Unlock()
	switch {
	case b.syncing:
		return beeSyncing
	case depth < 17:
		return failure(http.StatusBadRequest, "invalid depth")
	case amount.Cmp(big.NewInt(b.price*b.minBlocks)) <= 0:
		return failure(http.StatusBadRequest, "insufficient amount for 24h minimum validity")
	}
	id := b.newHash()
	return b.transaction(http.StatusCreated, paid("buy", id, amount, depth), func() { b.batches[id] = &batch{depth, amount} })
}

func (b *Bee) change(kind, id, number string) answer {
	b.state.Lock()
	defer b.state.Unlock()
	n, ok := new(big.Int).SetString(number, 10)
	known := b.batches[id]
	switch {
	case b.syncing:
		return beeSyncing
	case known == nil:
		return failure(http.StatusNotFound, "issuer does not exist")
	case !ok || n.Sign() <= 0 || kind == "dilute" && (n.BitLen() > 8 || int(n.Int64()) <= known.depth):
		return failure(http.StatusBadRequest, "invalid path params")
	case kind == "dilute":
		return b.transaction(http.StatusAccepted, paid(kind, id, new(big.Int), int(n.Int64())), func() { known.depth = int(n.Int64()) })
	}
	return b.transaction(http.StatusAccepted, paid(kind, id, n, known.depth), func() { known.amount = new(big.Int).Add(known.amount, n) })
}

// transaction returns an answer that, if its spend takes place, pays and applies the change.
func (b *Bee) transaction(status int, spend *Spend, change func()) answer {
	spend.TxHash = "0x" + b.newHash()
	return answer{status: status, body: object{"batchID": spend.Batch, "txHash": spend.TxHash}, spend: spend, apply: func() {
		b.locked(func() {
			b.balance.Sub(b.balance, spend.PLUR)
			change()
		})
	}}
}

func (b *Bee) look(what, id string) answer {
	b.state.Lock()
	defer b.state.Unlock()
	describe := func(id string) object {
		return object{"batchID": id, "depth": b.batches[id].depth, "amount": b.batches[id].amount.String()}
	}
	var body object
	switch {
	case what == "chainstate":
		if body = (object{"block": 1, "currentPrice": strconv.FormatInt(b.price, 10)}); b.syncing {
			body["currentPrice"] = "0"
		}
		if !b.old {
			body["minimumValidityBlocks"] = b.minBlocks
		}
	case b.syncing:
		return beeSyncing
	case what == "wallet":
		body = object{"bzzBalance": b.balance.String(), "nativeTokenBalance": "2000000000000000000"}
	case id == "":
		list := []object{}
		for id := range b.batches {
			list = append(list, describe(id))
		}
		body = object{what: list}
	case b.old:
		return failure(http.StatusNotFound, "Not Found")
	case b.batches[id] == nil:
		return failure(http.StatusNotFound, "batch not found")
	default:
		body = describe(id)
	}
	return answer{status: http.StatusOK, body: body}
}

func paid(kind, id string, amount *big.Int, depth int) *Spend {
	return &Spend{Kind: kind, Batch: id, Depth: depth, PLUR: new(big.Int).Lsh(amount, uint(depth))}
}
