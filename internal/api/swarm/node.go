package swarm

import (
	"cmp"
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
	// A price is used for freshPrice without asking again, and for recentPrice while
	// Bee is slow to answer.
	freshPrice  = 2 * time.Second
	recentPrice = time.Minute
	// lookupTimeout ends a look-up, which goes on after its callers have given up.
	lookupTimeout = 10 * time.Second
	// maxAnswer bounds Bee's answers, of which the list of all batches is the longest.
	maxAnswer = 64 << 20
)

var errNotFound = errors.New("status 404")

// client goes straight to the node: through no proxy, and to no other address.
var client = &http.Client{
	Transport:     &http.Transport{MaxIdleConnsPerHost: 16, MaxConnsPerHost: 64, IdleConnTimeout: time.Minute},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// node asks a Bee node for prices and depths. Concurrent callers share look-ups.
type node struct {
	base    *url.URL
	lookups singleflight.Group
	// last is the latest rate, or nil if the latest look-up of it failed.
	last atomic.Pointer[rate]
}

// rate is what storage costs.
type rate struct {
	// price is in PLUR per chunk and block.
	price *big.Int
	// minBlocks is the life that a new batch must exceed.
	minBlocks int64
	// heard is when Bee told it, and slow says that this took so long that a request may not get it in time.
	heard time.Time
	slow  bool
}

// parseAddress reads a host and port, or an http or https URL.
func parseAddress(address string) (*url.URL, error) {
	if !strings.Contains(address, "://") {
		address = "http://" + address
	}
	base, err := url.Parse(address)
	if err != nil || base.Scheme != "http" && base.Scheme != "https" || base.Host == "" || base.RawQuery != "" {
		return nil, errors.New("the address of Bee must be a host and port, such as 127.0.0.1:1633, or an http or https URL")
	}
	return base, nil
}

// rate returns the price of storage. It waits for Bee until the deadline, and longer
// only for a node that is known to be slow.
func (n *node) rate(ctx context.Context, deadline time.Time) (*rate, error) {
	last := n.last.Load()
	switch {
	case last.within(freshPrice):
		return last, nil
	case last.within(recentPrice):
		deadline = time.Now().Add(budget.Patience / 3)
	case last != nil && last.slow:
		deadline = time.Now().Add(lookupTimeout)
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	r, err := n.askRate(ctx, time.Time{})
	if last := n.last.Load(); err != nil && ctx.Err() != nil && last.within(recentPrice) {
		return last, nil
	}
	return r, err
}

// within reports whether there is a rate, and it is younger than age.
func (r *rate) within(age time.Duration) bool { return r != nil && time.Since(r.heard) < age }

// measure asks for the price until Bee gives one, so that a slow node is known to be
// slow before the first purchase. A quick node's price is not kept: if such a node
// stops answering, it is down.
func (n *node) measure(ctx context.Context) {
	for wait := time.Second; n.last.Load() == nil; wait = min(2*wait, recentPrice) {
		if r, err := lookUp(ctx, n, "measure", time.Time{}, n.fetchRate); err == nil {
			if r.slow {
				n.last.CompareAndSwap(nil, r)
			}
			return
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

// askRate returns the rate from a look-up that began no earlier than since.
func (n *node) askRate(ctx context.Context, since time.Time) (*rate, error) {
	return lookUp(ctx, n, "chainstate", since, func(ctx context.Context) (*rate, error) {
		r, err := n.fetchRate(ctx)
		n.last.Store(r)
		return r, err
	})
}

func (n *node) fetchRate(ctx context.Context) (*rate, error) {
	var state struct {
		CurrentPrice          json.Number
		MinimumValidityBlocks json.Number
	}
	began := time.Now()
	if err := n.get(ctx, "chainstate", &state); err != nil {
		return nil, err
	}
	price, ok := decimal(state.CurrentPrice.String())
	if !ok || price.Sign() <= 0 {
		return nil, errors.New("the Bee node has no price; it may be syncing")
	}
	minBlocks, _ := state.MinimumValidityBlocks.Int64() // older nodes do not say
	return &rate{
		price: price, minBlocks: cmp.Or(max(minBlocks, 0), minHours*blocksPerHour),
		heard: time.Now(), slow: time.Since(began) > budget.Patience/2,
	}, nil
}

type batchInfo struct {
	BatchID string
	Depth   uint8
}

// depth returns the depth of a batch, from a look-up that began after the call,
// because a dilution may have raised it at any moment before.
func (n *node) depth(ctx context.Context, id string) (int, error) {
	since := time.Now()
	batch, err := lookUp(ctx, n, id, since, func(ctx context.Context) (batch batchInfo, err error) {
		err = n.get(ctx, "batches/"+id, &batch)
		return batch, err
	})
	if errors.Is(err, errNotFound) { // older nodes have only the list
		batch, err = n.findListed(ctx, id, since)
	}
	if err == nil && batch.Depth == 0 {
		err = errors.New("asking Bee for a batch: its answer has no depth")
	}
	return int(batch.Depth), err
}

func (n *node) findListed(ctx context.Context, id string, since time.Time) (batchInfo, error) {
	list, err := lookUp(ctx, n, "batches", since, func(ctx context.Context) (list struct{ Batches []batchInfo }, err error) {
		err = n.get(ctx, "batches", &list)
		return list, err
	})
	if err != nil && !errors.Is(err, errNotFound) {
		return batchInfo{}, err
	}
	for _, batch := range list.Batches {
		if strings.EqualFold(batch.BatchID, id) {
			return batch, nil
		}
	}
	return batchInfo{}, errBatchNotFound
}

// lookUp returns the result of a call of ask that began no earlier than since.
// Callers with the same key share one.
func lookUp[T any](ctx context.Context, n *node, key string, since time.Time, ask func(context.Context) (T, error)) (none T, _ error) {
	type answer struct {
		began time.Time
		value T
	}
	for {
		select {
		case result := <-n.lookups.DoChan(key, func() (any, error) {
			ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
			defer cancel()
			began := time.Now()
			value, err := ask(ctx)
			return answer{began, value}, err
		}):
			if a := result.Val.(answer); !a.began.Before(since) {
				return a.value, result.Err
			}
		case <-ctx.Done():
			return none, fmt.Errorf("waiting for Bee: %w", ctx.Err())
		}
	}
}

// get decodes Bee's answer at a path. Its errors hold no batch id and no credentials.
func (n *node) get(ctx context.Context, path string, into any) error {
	err := n.decode(ctx, path, into)
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	if err != nil {
		what, _, _ := strings.Cut(path, "/")
		return fmt.Errorf("asking Bee for /%s: %w", what, err)
	}
	return nil
}

func (n *node) decode(ctx context.Context, path string, into any) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, n.base.JoinPath(path).String(), nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		return json.NewDecoder(io.LimitReader(response.Body, maxAnswer)).Decode(into)
	case http.StatusNotFound:
		return errNotFound
	}
	return fmt.Errorf("status %d", response.StatusCode)
}
