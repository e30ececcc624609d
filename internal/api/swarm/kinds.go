package swarm

import (
	"context"
	"errors"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Kinds holds the three Swarm APIs.
var Kinds = []api.Kind{
	{Name: string(Pool), New: Pool.open},
	{Name: string(Stamps), AddressOf: "Bee", OwnUnits: []string{"BZZ", "xBZZ"}, New: Stamps.open},
	{Name: string(Bee), AddressOf: "Bee", OwnUnits: []string{"BZZ", "xBZZ"}, New: Bee.open},
}

type door struct {
	kind    API
	router  Router
	profile api.Profile
	node    *Node
	noPrice *logs.Throttle
}

func (kind API) open(setup api.Setup) (_ api.API, err error) {
	d := &door{kind: kind, router: kind.Router(), profile: api.Profile{
		Sizes: Sizes, Oversize: Oversize, Ceiling: new(budget.Unlimited), Wording: kind.Wording(),
		Envelope: PoolEnvelope, MaxRetryAfter: time.Minute,
	}}
	if kind == Pool {
		d.profile.Alternative, d.profile.ReadsResponses = &StampPurchase, true
		return d, nil
	}
	d.profile.Units, d.profile.Ceiling, d.profile.LooksUp = map[string][]string{"BZZ": {"xBZZ"}}, new(10*budget.One), true
	if kind == Bee {
		d.profile.Envelope, d.profile.MaxRetryAfter, d.profile.DropHeaders = BeeEnvelope, 0, GasHeaders[:]
	}
	d.noPrice = logs.Throttled(zap.ErrorLevel, "Bee gives no price, so spending requests get 503", zap.String("budget", setup.Budget))
	d.node, err = NewNode(setup.Address)
	return d, err
}

func (d *door) Profile() *api.Profile { return &d.profile }

func (d *door) Route(method, path string) api.Effect {
	switch d.router.Route(method, path).Op {
	case Free:
		return api.Free
	case PoolStatus:
		return api.Edited
	case Forbidden:
		return api.Closed
	}
	return api.Spends
}

// CheckAlternative rejects an alternative that sends callers back to the pool.
func (d *door) CheckAlternative(a *refusal.Alternative) error {
	if a != nil && Pool.Router().Route(http.MethodPost, a.Endpoint).Op.Spends() {
		return errors.New("the alternative cannot be the pool itself, whose stamps are not for sale")
	}
	return nil
}

var (
	errForbidden = &refusal.Refusal{
		Status: http.StatusForbidden, Code: refusal.RouteForbidden,
		Message: "This route moves the node's funds in a way that no budget covers, so it is closed here. The operator can call it on the node itself.",
	}
	errNoPrice = &refusal.Refusal{
		Status: http.StatusServiceUnavailable, Code: refusal.Unavailable,
		Message: "This gateway cannot get a price from its Bee node just now, so it spends nothing. Nothing was charged; try again in a minute.",
	}
	errUnknownBatch = &refusal.Refusal{
		Status: http.StatusNotFound, Code: BatchNotFound,
		Message: "The Bee node does not know this batch. Check its id; a new batch takes about a minute to appear.",
	}
)

func (d *door) Read(r api.Request) (_ api.Order, err error) {
	route := d.router.Route(r.Method, r.Path)
	if route.Op == Forbidden {
		return nil, errForbidden
	}
	var body []byte
	if route.NeedsBody() {
		if body, err = r.Body.Bytes(); err != nil {
			return nil, err
		}
	}
	s := &spending{door: d}
	if s.order, err = route.Read(body); err != nil {
		return nil, err
	}
	return s, nil
}

func (d *door) Edit(_ api.Request, body []byte, standing api.Standing) ([]byte, error) {
	return StatusAdditions{Budget: standing.Left(), Errors: standing.Troubles(), BlankIDs: standing.ListsAllowances()}.Merge(body)
}

type spending struct {
	api.Defaults
	door     *door
	order    Order
	deadline time.Time
}

func (s *spending) Learn(ctx context.Context, needs api.Need) error {
	if s.door.node == nil {
		return nil
	}
	var facts Fact
	for need, fact := range map[api.Need]Fact{api.NeedViable: FactViable, api.NeedSize: FactSize, api.NeedAllowance: FactUnits, api.NeedCost: FactCost} {
		if needs&need != 0 {
			facts |= fact
		}
	}
	if s.deadline.IsZero() {
		s.deadline = time.Now().Add(budget.Patience)
	}
	lookups, cancel := context.WithDeadline(ctx, s.deadline)
	defer cancel()
	switch err := s.order.Learn(lookups, s.door.node, facts); {
	case err == nil:
		return nil
	case errors.Is(err, ErrUnknownBatch):
		return errUnknownBatch
	case ctx.Err() == nil:
		s.door.noPrice.Log(err)
	}
	return errNoPrice
}

func (s *spending) Cost(unit string) budget.Amount {
	if unit == "" {
		return s.order.Units()
	}
	return s.order.Cost()
}

func (s *spending) Value(budget.Dimension) string { return s.order.Size() }

func (s *spending) Review(_ context.Context, terms api.Terms) (api.Plan, error) {
	if s.order.Absurd() && !terms.TooCostly {
		return api.Plan{}, errors.New("it would cost more BZZ than there are")
	}
	return api.Plan{}, s.order.Doomed()
}

func (s *spending) Follow(head api.Response) api.Follow {
	return api.Follow{Hold: s.door.kind == Pool && head.Status < http.StatusMultipleChoices}
}

func (s *spending) Conclude(r api.Response, result api.Result) api.Result {
	switch kind := s.door.kind; {
	case kind == Bee && (r.Status == http.StatusNotImplemented || r.Status == http.StatusServiceUnavailable):
		result.Outcome = budget.Refunded // Bee gives these before it spends
	case kind == Pool && r.Status >= http.StatusInternalServerError:
		result.Empty = true
	case kind == Pool && result.Outcome == budget.Kept:
		result.Size, result.Worth, result.Unread = s.order.Upgrade(r.Body)
	}
	return result
}
