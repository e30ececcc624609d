package swarm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/big"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// priceAge is for how long a price is used.
	priceAge = 2 * time.Second
	// maxAnswer bounds Bee's answers, of which the list of all batches is the longest.
	maxAnswer = 64 << 20
)

// ErrUnknownBatch says that Bee answered, and does not know the batch.
var ErrUnknownBatch = errors.New("the Bee node does not know the batch")

var errNotFound = errors.New("status 404")

// client goes straight to the node: through no proxy, and to no other address.
var client = &http.Client{
	Transport:     &http.Transport{MaxIdleConnsPerHost: 16, MaxConnsPerHost: 64, IdleConnTimeout: time.Minute},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	Timeout:       budget.Patience,
}

// Node asks a Bee node for prices and depths. Concurrent callers share look-ups.
type Node struct {
	base    *url.URL
	flights singleflight.Group
	price   atomic.Pointer[answer]
}

// answer is what one look-up found, and when it began.
type answer struct {
	asked  time.Time
	price  *big.Int
	depths map[string]int
}

// NewNode returns the node at address: a host and port, or an http or https URL.
func NewNode(address string) (*Node, error) {
	if !strings.Contains(address, "://") {
		address = "http://" + address
	}
	base, err := url.Parse(address)
	if err != nil || base.Scheme != "http" && base.Scheme != "https" || base.Host == "" || base.RawQuery != "" {
		return nil, errors.New("the address of Bee must be a host and port, such as 127.0.0.1:1633, or an http or https URL")
	}
	return &Node{base: base}, nil
}

// Price returns the price of storage, in PLUR per chunk and block.
func (n *Node) Price(ctx context.Context) (*big.Int, error) {
	since := time.Now().Add(-priceAge)
	if last := n.price.Load(); last != nil && last.asked.After(since) {
		return last.price, nil
	}
	a, err := n.ask(ctx, "chainstate", since, func(body *json.Decoder, a *answer) error {
		var state struct{ CurrentPrice json.Number }
		if err := body.Decode(&state); err != nil {
			return err
		}
		price, ok := decimal(state.CurrentPrice.String())
		if !ok || price.Sign() <= 0 {
			return errors.New("there is no price; the node may be syncing")
		}
		a.price = price
		n.price.Store(a)
		return nil
	})
	return a.price, err
}

type batchInfo struct {
	BatchID string
	Depth   uint8
}

// Depth returns the depth of a batch, from a look-up that began after the call,
// because a dilution may have raised it at any moment before.
func (n *Node) Depth(ctx context.Context, id string) (int, error) {
	since := time.Now()
	a, err := n.ask(ctx, "batches/"+id, since, func(body *json.Decoder, a *answer) error {
		var batch batchInfo
		err := body.Decode(&batch)
		a.depths = map[string]int{id: int(batch.Depth)}
		return err
	})
	if errors.Is(err, errNotFound) { // older nodes have only the list
		a, err = n.ask(ctx, "batches", since, func(body *json.Decoder, a *answer) error {
			var list struct{ Batches []batchInfo }
			err := body.Decode(&list)
			a.depths = make(map[string]int, len(list.Batches))
			for _, batch := range list.Batches {
				a.depths[strings.ToLower(batch.BatchID)] = int(batch.Depth)
			}
			return err
		})
	}
	depth, known := a.depths[id]
	switch {
	case err != nil && !errors.Is(err, errNotFound):
		return 0, err
	case !known:
		return 0, ErrUnknownBatch
	case depth == 0:
		return 0, errors.New("asking Bee for a batch: its answer has no depth")
	}
	return depth, nil
}

// ask returns the answer of a look-up that began no earlier than since.
func (n *Node) ask(ctx context.Context, path string, since time.Time, read func(*json.Decoder, *answer) error) (*answer, error) {
	for {
		flight := n.flights.DoChan(path, func() (any, error) {
			a := &answer{asked: time.Now()}
			return a, n.get(path, func(body *json.Decoder) error { return read(body, a) })
		})
		select {
		case result := <-flight:
			if a := result.Val.(*answer); a.asked.Before(since) {
				continue
			} else if result.Err == nil {
				return a, nil
			}
			return new(answer), fmt.Errorf("asking Bee for /%s: %w", path, result.Err)
		case <-ctx.Done():
			return new(answer), fmt.Errorf("asking Bee for /%s: %w", path, ctx.Err())
		}
	}
}

func (n *Node) get(path string, read func(*json.Decoder) error) error {
	response, err := client.Get(n.base.JoinPath(path).String())
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		return read(json.NewDecoder(io.LimitReader(response.Body, maxAnswer)))
	case http.StatusNotFound:
		return errNotFound
	}
	return fmt.Errorf("status %d", response.StatusCode)
}
