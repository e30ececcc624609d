// Package budgetkey meters work that runs on the caller's machine. A Client
// asks a budget_keys server for a short-lived signed key that is good for a
// number of combos, and spends from it locally. The server's clock and ledger
// set the pace, so restarting or parallelising the program gains nothing.
//
// The package also holds the format of keys, requests and refusals, for the
// server and for the client. It imports nothing of Caddy.
package budgetkey

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"
)

// DefaultTimeout is the Timeout of a Config that does not set it.
const DefaultTimeout = 500 * time.Millisecond

const (
	// maxCombosLife is how long a known max_combos is trusted, so that a program
	// that runs for days notices an upgrade.
	maxCombosLife = 10 * time.Minute
	// observerRest is how long an observer repeats a failure that names no wait.
	observerRest = time.Minute
)

// Config is what a Client needs to know.
type Config struct {
	// URL is the server's budget_keys endpoint.
	URL string
	// PublicKeys holds the signing keys to trust. Build them into the program:
	// a user who can replace them can sign keys of their own.
	PublicKeys []PublicKey
	// DeviceHash names this machine, and should be the same at every run.
	DeviceHash string
	// LicenseHash names the user's licence, if there is one.
	LicenseHash string
	// Version is the version of the calling program.
	Version string

	// Timeout is the longest that Spend waits for the server.
	Timeout time.Duration
	// HTTPClient is http.DefaultClient unless set.
	HTTPClient *http.Client
	// Observe, if set, turns enforcement off: Spend asks for keys as usual, but
	// passes what it would have refused to Observe and returns nil.
	Observe func(n int, refusal error)
}

// Client spends combos from keys, which it keeps in memory only. It is safe for
// concurrent use; a program needs one.
type Client struct {
	config  Config
	request Request // without RequestedCombos and Nonce
	now     func() instant

	mu      sync.Mutex
	key     heldKey
	flight  *flight // the request under way, if any
	tooMany memory  // an ExceedsKeyError
	resting memory  // an observer's last failure
}

// instant is a moment on the clock that the user can set, and on the one that they cannot.
type instant struct {
	wall    time.Time
	running time.Duration
}

type heldKey struct {
	left     int64
	expires  time.Time
	deadline time.Duration
	// skew is set if the key had expired when it came. Another would have too,
	// so this answers every spend until the deadline, or until the clock is fixed.
	skew *ClockError
}

// memory is a failure that is repeated for a while without asking again.
type memory struct {
	err   error
	asked int64
	until time.Duration
}

func (m *memory) recall(n int64, now instant) error {
	if now.running < m.until && holdsFor(m.err, m.asked, n) {
		return m.err
	}
	return nil
}

// flight is one request, which every caller who needs a key waits for.
type flight struct {
	asked int64
	// claimed says that the caller who asked is still waiting. That caller is
	// paid first, so that smaller spends cannot starve a large one.
	claimed bool
	done    chan struct{}
	err     error
}

// New returns a client. It makes no request.
func New(config Config) (*Client, error) {
	if u, err := url.Parse(config.URL); err != nil || u.Host == "" || u.Scheme != "https" && u.Scheme != "http" {
		return nil, fmt.Errorf("budgetkey: URL %q is not like https://example.com/api/sweep-key", config.URL)
	}
	if len(config.PublicKeys) == 0 {
		return nil, errors.New("budgetkey: there are no public keys, so no key could be verified")
	}
	if config.Timeout < 0 {
		return nil, errors.New("budgetkey: the timeout is negative")
	}
	request := Request{DeviceHash: config.DeviceHash, LicenseHash: config.LicenseHash, Version: config.Version, RequestedCombos: 1}
	for _, key := range config.PublicKeys {
		if _, err := key.decode(); err != nil {
			return nil, fmt.Errorf("budgetkey: %w", err)
		}
		if slices.Contains(request.KeyVersions, int(key.Version)) {
			return nil, fmt.Errorf("budgetkey: there are two public keys of version %d", key.Version)
		}
		request.KeyVersions = append(request.KeyVersions, int(key.Version))
	}
	if err := request.Validate(); err != nil {
		return nil, fmt.Errorf("budgetkey: %w", err)
	}
	config.PublicKeys = slices.Clone(config.PublicKeys)
	config.Timeout = cmp.Or(config.Timeout, DefaultTimeout)
	config.HTTPClient = cmp.Or(config.HTTPClient, http.DefaultClient)
	start := time.Now()
	return &Client{config: config, request: request, now: func() instant {
		now := time.Now()
		return instant{wall: now.Round(0), running: now.Sub(start)}
	}}, nil
}

// Spend pays for n combos, before the work is done. It debits the key that it
// holds, or replaces that with a new one; one spend never spans two keys. If it
// returns an error, nothing was paid and the work must not be done.
//
// The error is a *RateLimitedError, *QuotaExhaustedError, *OfflineError,
// *ExceedsKeyError, *RejectedError or *ClockError, or wraps ErrInvalidKey, or
// is that of ctx.
func (c *Client) Spend(ctx context.Context, n int) error {
	if n < 0 {
		return fmt.Errorf("budgetkey: cannot spend %d combos", n)
	}
	if err := ctx.Err(); err != nil || n == 0 {
		return err
	}
	err := c.spend(ctx, int64(n))
	if err != nil && c.config.Observe != nil && ctx.Err() == nil {
		c.config.Observe(n, err)
		return nil
	}
	return err
}

func (c *Client) spend(ctx context.Context, n int64) error {
	var timeout <-chan time.Time
	for {
		f, mine, err := c.debitOrFetch(ctx, n)
		if f == nil {
			return err
		}
		if timeout == nil {
			timeout = time.After(c.config.Timeout)
		}
		var impatience error
		select {
		case <-f.done:
		case <-ctx.Done():
			impatience = ctx.Err()
		case <-timeout:
			impatience = c.noAnswer()
		}
		if impatience != nil && (!mine || c.abandon(f)) {
			return impatience
		}
		if mine || holdsFor(f.err, f.asked, n) {
			return f.err
		}
	}
}

// debitOrFetch settles a spend at once, or returns the flight to wait for.
func (c *Client) debitOrFetch(ctx context.Context, n int64) (f *flight, mine bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.now()
	if now.running < c.key.deadline {
		if now.wall.Before(c.key.expires) {
			c.key.skew = nil
			if c.key.debit(n) {
				return nil, false, nil
			}
		} else if c.key.skew != nil {
			return nil, false, c.key.skew
		}
	}
	if err := cmp.Or(c.tooMany.recall(n, now), c.resting.recall(n, now)); err != nil {
		return nil, false, err
	}
	if c.flight != nil {
		return c.flight, false, nil
	}
	c.flight = &flight{asked: n, claimed: true, done: make(chan struct{})}
	// The request outlives a caller who leaves: the key is charged for, and others may want it.
	go c.fly(context.WithoutCancel(ctx), c.flight, now)
	return c.flight, true, nil
}

func (k *heldKey) debit(n int64) bool {
	if k.left >= n {
		k.left -= n
		return true
	}
	return k.left == Unlimited
}

// abandon gives up the first claim on a flight, unless that has already ended.
func (c *Client) abandon(f *flight) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	f.claimed = false
	return c.flight == f
}

func (c *Client) fly(ctx context.Context, f *flight, sent instant) {
	key, err := c.fetch(ctx, f.asked)

	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.now()
	if err == nil {
		err = c.holdLocked(key, sent, now)
	}
	if err != nil {
		c.rememberLocked(err, f.asked, now)
	} else if f.claimed {
		c.key.debit(f.asked)
	}
	f.err, c.flight = err, nil
	close(f.done)
}

// holdLocked counts a key's life from when it was asked for, so that holding
// back the answer extends nothing.
func (c *Client) holdLocked(key Key, sent, now instant) error {
	life := time.Duration(key.TTL) * time.Second
	held := heldKey{left: key.Combos, expires: time.Time(key.ExpiresAt), deadline: sent.running + life}
	if now.running >= held.deadline {
		return &OfflineError{errors.New("the answer took longer than the key lasts")}
	}
	c.key = held
	if !now.wall.Before(held.expires) {
		c.key.skew = &ClockError{Ahead: now.wall.Sub(held.expires.Add(-life))}
		return c.key.skew
	}
	return nil
}

func (c *Client) rememberLocked(err error, asked int64, now instant) {
	if _, ok := errors.AsType[*ExceedsKeyError](err); ok {
		c.tooMany = memory{err, asked, now.running + maxCombosLife}
		return
	}
	// An observer's program carries on after a failure, and must not wait for a
	// round trip, or a timeout, at every spend.
	if c.config.Observe != nil {
		rest := observerRest
		if limited, ok := errors.AsType[*RateLimitedError](err); ok {
			rest = limited.RetryAfter
		}
		c.resting = memory{err, asked, now.running + rest}
	}
}
