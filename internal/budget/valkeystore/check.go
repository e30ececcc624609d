package valkeystore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/valkey-io/valkey-go"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// format is the version of the ledger's layout on the server.
const format = 2

// checkEvery is how often the server's settings and the ledger are checked.
const checkEvery = time.Second

// The fields of the ledger's own hash. The last ends in the name of a budget.
const (
	fieldFormat  = "format"
	fieldSecret  = "secret"
	fieldCreated = "created"
	fieldBudget  = "budget:"
)

func (s *Store) ledgerKey() string { return s.config.prefix + ":ledger" }

// ledgerScript returns the ledger's hash, and in its field "found" the format that
// the hash had. It creates the hash if there is none, and upgrades one of format 1.
var ledgerScript = valkey.NewLuaScript(`#!lua flags=allow-oom
local found = redis.call('HGET', KEYS[1], 'format') or ''
if redis.call('HEXISTS', KEYS[1], 'secret') == 0 then
  local time = redis.call('TIME')
  local created = ARGV[3] ~= '' and ARGV[3] or string.format('%d%06d', time[1], time[2])
  redis.call('HSET', KEYS[1], 'format', ARGV[1], 'secret', ARGV[2], 'created', created)
elseif found == '1' then
  redis.call('HSET', KEYS[1], 'format', ARGV[1])
end
local fields = redis.call('HGETALL', KEYS[1])
table.insert(fields, 'found')
table.insert(fields, found)
return fields`)

// errUnfit is wrapped by the reasons not to use a server that does answer.
var errUnfit = errors.New("the server is refused")

// checker is the part of a Store that checks the server and the ledger.
type checker struct {
	// fit is the client, once the server has passed a check and until it is found
	// unfit. Otherwise it is nil, and whyNot says why.
	fit    atomic.Pointer[valkey.Client]
	whyNot atomic.Pointer[error]
	// tried is closed once the first check is over.
	tried     chan struct{}
	triedOnce sync.Once

	hasher atomic.Pointer[budget.Hasher]
	// ledger is the ledger's hash, as it was last seen.
	ledger atomic.Pointer[map[string]string]

	checking sharedRun // guards the rest
	client   valkey.Client
	advised  bool
}

// usable returns the client, or why the server may not be used.
func (c *checker) usable(ctx context.Context) (valkey.Client, error) {
	if client := c.fit.Load(); client != nil {
		return *client, nil
	}
	select {
	case <-c.tried:
	case <-ctx.Done():
		return nil, errSlow
	}
	if client := c.fit.Load(); client != nil {
		return *client, nil
	}
	return nil, *c.whyNot.Load()
}

// keepChecking checks the server until the store closes, and then disconnects.
func (s *Store) keepChecking() {
	for s.ctx.Err() == nil {
		wait := checkEvery
		if s.check() != nil {
			wait = 2 * retryEvery
		}
		select {
		case <-time.After(wait):
		case <-s.ctx.Done():
		}
	}
	s.checking.mu.Lock()
	defer s.checking.mu.Unlock()
	if s.client != nil {
		s.client.Close()
	}
}

// check connects, checks the server's settings and reads the ledger. Once that has
// worked, a server that is silent stays in use, and only an unfit one does not:
// when one node of a cluster is down, the budgets on the others go on.
func (s *Store) check() error {
	return s.checking.do(func() error {
		defer s.triedOnce.Do(func() { close(s.tried) })
		err := s.readImport()
		if err == nil {
			err = s.connect()
		}
		if err == nil {
			err = s.checkServers(s.ctx)
		}
		if err == nil {
			err = s.readLedger(s.ctx)
		}
		if err == nil {
			s.fit.Store(new(s.client))
			s.outages.end(s)
			return nil
		}
		err = s.unavailable(err)
		s.whyNot.Store(&err)
		if errors.Is(err, errUnfit) {
			s.fit.Store(nil)
		}
		if s.fit.Load() == nil && s.ctx.Err() == nil {
			s.outages.begin(s, err)
		}
		return err
	})
}

func (s *Store) connect() error {
	if s.client != nil || s.ctx.Err() != nil {
		return s.ctx.Err()
	}
	client, err := valkey.NewClient(s.config.client)
	if err == nil {
		s.client = client
	}
	return err
}

// checkServers checks each server that answers. In a cluster, that includes the
// replicas, since any of them may be promoted.
func (s *Store) checkServers(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, budget.Patience/2)
	defer cancel()
	nodes := s.client.Nodes()
	results := make(chan error, len(nodes))
	for address, node := range nodes {
		advise := !s.advised
		go func() { results <- s.checkServer(ctx, address, node, advise) }()
	}
	var silent error
	answered := false
	for range nodes {
		switch err := <-results; {
		case errors.Is(err, errUnfit):
			return err
		case err != nil:
			silent = err
		default:
			answered = true
		}
	}
	if !answered {
		return silent
	}
	s.advised = true
	return nil
}

func (s *Store) checkServer(ctx context.Context, address string, node valkey.Client, advise bool) error {
	settings, err := s.readSettings(ctx, node, advise)
	if err != nil {
		return err
	}
	policy, appendOnly := settings["maxmemory-policy"], settings["appendonly"]
	major, _, _ := strings.Cut(settings["version"], ".")
	switch version, err := strconv.Atoi(major); {
	case err == nil && version < 7:
		return fmt.Errorf("%w: %s runs version %s; use Valkey, or Redis 7 or later", errUnfit, address, settings["version"])
	case settings["mode"] == "sentinel":
		return fmt.Errorf("%w: %s is a Sentinel; add ?master_set=<name> to the URL", errUnfit, address)
	case policy != "" && policy != "noeviction":
		return fmt.Errorf("%w: %s has maxmemory-policy %s, so it may evict counters and hand out fresh budgets; set maxmemory-policy noeviction",
			errUnfit, address, policy)
	case appendOnly == "no" && s.config.requireAOF:
		return fmt.Errorf("%w: %s has appendonly no, so a restart would hand out fresh budgets; set appendonly yes and appendfsync always",
			errUnfit, address)
	case !advise:
	case policy == "" || appendOnly == "":
		s.log().Warn("the server does not show its settings; make sure that it has maxmemory-policy noeviction, appendonly yes and appendfsync always",
			zap.String("node", address))
	case appendOnly == "no":
		s.log().Warn("the server has appendonly no, which require_aof=false allows; a restart without a replica to take over refills every budget",
			zap.String("node", address))
	case settings["appendfsync"] == "":
		s.log().Warn("appendfsync cannot be checked, because CONFIG GET is not allowed; unless it is always, the server's last charges are lost if its machine fails",
			zap.String("node", address))
	case settings["appendfsync"] != "always":
		s.log().Warn("the server's last charges are lost if its machine fails; set appendfsync always",
			zap.String("node", address), zap.String("appendfsync", settings["appendfsync"]))
	}
	return nil
}

// readSettings reads what the server lets us. Hosted servers often forbid
// CONFIG, so that is asked only once, or if INFO is not enough.
func (s *Store) readSettings(ctx context.Context, node valkey.Client, all bool) (map[string]string, error) {
	settings := map[string]string{}
	info, err := node.Do(ctx, node.B().Info().Build()).ToString()
	if isDisconnect(err) {
		return nil, err
	}
	for line := range strings.Lines(info) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), ":"); name {
		case "redis_version":
			settings["version"] = value
		case "redis_mode", "server_mode":
			settings["mode"] = value
		case "maxmemory_policy":
			settings["maxmemory-policy"] = value
		case "aof_enabled":
			settings["appendonly"] = map[string]string{"0": "no", "1": "yes"}[value]
		case "loading", "async_loading":
			if value == "1" { // it reports no AOF while it reads one
				return nil, errors.New("the server is loading its data")
			}
		}
	}
	// A replica turns its AOF off while it copies its primary.
	if all || err != nil || s.config.requireAOF && settings["appendonly"] == "no" {
		config, err := node.Do(ctx, node.B().ConfigGet().Parameter("maxmemory-policy", "appendonly", "appendfsync").Build()).AsStrMap()
		if isDisconnect(err) {
			return nil, err
		}
		for name, value := range config {
			settings[name] = value
		}
	}
	return settings, nil
}

// readLedger reads the ledger's hash. If that has gone, it is made again with the
// secret that is in use, so that the gateways go on agreeing about keys.
func (s *Store) readLedger(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, budget.Patience)
	defer cancel()
	var before map[string]string
	if seen := s.ledger.Load(); seen != nil {
		before = *seen
	}
	secret := before[fieldSecret]
	if snapshot := s.snapshot.Load(); secret == "" && snapshot != nil {
		secret = string(snapshot.Secret)
	} else if secret == "" {
		random := make([]byte, budget.SecretSize)
		rand.Read(random)
		secret = string(random)
	}
	fields, err := ledgerScript.Exec(ctx, s.client, []string{s.ledgerKey()}, []string{strconv.Itoa(format), secret, s.lentTime()}).AsStrMap()
	if err != nil {
		return err
	}
	if fields[fieldFormat] != strconv.Itoa(format) {
		return fmt.Errorf("%w: its ledger has format %q, and this build reads format %d; upgrade Caddy", errUnfit, fields[fieldFormat], format)
	}
	switch {
	case before != nil && fields[fieldCreated] != before[fieldCreated]:
		s.log().Error("the server has come back empty, so budgets have been refilled; restore it from a backup, or pause them", zap.String("prefix", s.config.prefix))
	case fields["found"] == "1":
		s.log().Info("the ledger has been upgraded to format 2; gateways of an earlier version now answer spending requests with 503", zap.String("prefix", s.config.prefix))
	case fields["found"] == "" && s.imported.Load():
		s.log().Warn("created a new, empty ledger; if there was one before, every budget has just been refilled", zap.String("prefix", s.config.prefix))
	}
	s.ledger.Store(&fields)
	if fields[fieldSecret] != before[fieldSecret] {
		s.hasher.Store(budget.NewHasher([]byte(fields[fieldSecret])))
	}
	return nil
}

// register lists a budget that has state in the ledger's hash, so that other
// gateways show it, and notice if that state is lost.
func (s *Store) register(ctx context.Context, name string) error {
	if seen := s.ledger.Load(); seen == nil || (*seen)[fieldBudget+name] != "" {
		return nil
	}
	return s.setInLedger(ctx, fieldBudget+name, "1")
}

// setScript is HSET, also on a server that is out of memory.
var setScript = valkey.NewLuaScript(`#!lua flags=allow-oom
return redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])`)

func (s *Store) setInLedger(ctx context.Context, field, value string) error {
	_, err := ask(ctx, s, func(ctx context.Context, c valkey.Client) (int64, error) {
		return setScript.Exec(ctx, c, []string{s.ledgerKey()}, []string{field, value}).AsInt64()
	})
	return err
}

// budgetCreated logs an error if a budget whose state has just been made had one
// before. In a cluster, that can be lost while the ledger's hash, on another node, is not.
func (s *Store) budgetCreated(name string, known bool, at budget.Micros) {
	registered := (*s.ledger.Load())[fieldBudget+name] != ""
	if known || registered {
		s.log().Error("the server has lost the counters of a budget, so it has been refilled; restore the server from a backup, or pause the budget",
			zap.String("budget", name))
	}
	if registered {
		// The time of creation is what monitoring watches. The log has said it all if this fails.
		go func() { _ = s.setInLedger(s.ctx, fieldCreated, formatTime(at)) }()
	}
}

func (s *Store) writesLost(name string) {
	s.log().Error("the server has lost its last writes, as a failover may; what they charged can be spent again", zap.String("budget", name))
}
