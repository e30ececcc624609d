package swarm

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/api/swarm/reconcile"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
)

// stampsAPI is swarm_connect's stamp API, which buys and extends batches for callers.
type stampsAPI struct {
	base
	pricer
	networks networks
	// own is the budget's door, and wallet the linked wallet door or nil.
	own, wallet api.Door
}

func newStamps(setup api.Setup) (_ api.API, err error) {
	s := &stampsAPI{base: base{stampRoutes, buyingProfile()}}
	if s.networks, err = networksOf(setup.Options); err != nil {
		return nil, err
	}
	s.profile.Envelope, s.profile.MaxRetryAfter = poolEnvelope, sdkPatience
	s.profile.ReadsResponses, s.profile.TakesPayments = true, s.networks != nil
	s.pricer, err = newPricer(setup)
	return s, err
}

// Read implements api.API.
func (s *stampsAPI) Read(r api.Request) (api.Order, error) {
	o, err := s.find(r.Method, r.Path).read(r)
	if err != nil {
		return nil, err
	}
	claim := s.networks.claim(r.Header)
	return &purchase{quote: quote{order: o, pricer: s.pricer}, stamps: s, claim: claim, asksPrice: claim == api.AsksPrice}, nil
}

// Start implements api.Starter.
func (s *stampsAPI) Start(ctx context.Context) {
	if s.wallet != nil || limitsMoreThanCeiling(s.own.Budget()) {
		s.link.node.measure(ctx)
	}
}

// purchase is a caller's order to buy or extend a batch.
type purchase struct {
	quote
	stamps *stampsAPI
	claim  api.Claim
	// asksPrice says that the request neither pays nor asks to be served for free.
	asksPrice bool
	shadow    bool

	// Once the order is admitted at a linked door, one of these is set: expected, if
	// the pool will take it to the wallet door, and else settleWallet.
	expected     *expected
	settleWallet func(api.Response)
}

// Review implements api.Order.
func (p *purchase) Review(ctx context.Context, terms api.Terms) (api.Plan, error) {
	p.shadow = terms.Shadow
	if p.asksPrice && p.stamps.own.Flag(ctx, p.servedFreeFlag()) {
		p.claim = api.NoClaim
	}
	linked := p.stamps.wallet != nil && !terms.Shadow && !p.neverFits()
	if linked { // the wallet door's limits need this, even if none here does
		if err := p.Learn(ctx, api.NeedViable); err != nil {
			return api.Plan{}, err
		}
	}
	plan, err := p.quote.Review(ctx, terms)
	if plan.Claim = p.claim; err == nil && linked {
		err = p.checkWallet(ctx)
	}
	return plan, err
}

// servedFreeFlag names the flag which says that the pool serves this operation for
// free, where it was expected to answer with its price.
func (p *purchase) servedFreeFlag() string { return "free-" + operationNames[p.op] }

// neverFits reports whether the order costs more than a limit at the front door ever allows.
// Then the wallet is not asked, or it would count as refusing an order that it was never to get.
func (p *purchase) neverFits() bool {
	cost := p.cost()
	return p.claim == api.NoClaim && slices.ContainsFunc(p.stamps.own.Budget().Limits, func(l *budget.Limit) bool {
		return l.Unit == bzz[0] && !l.Shadow && !l.Terms.Match && len(l.For) == 0 && l.Amount > 0 && l.Amount < cost
	})
}

// checkWallet returns the refusal that the wallet door would give. A payer loses
// the payment to a later refusal, so for a payer the highest price must fit.
func (p *purchase) checkWallet(ctx context.Context) error {
	if why := p.stamps.wallet.Check(ctx, p.atWallet(p.claim != api.Pays && p.op != opForOwner)); why != nil {
		return why
	}
	return nil
}

// Admitted implements api.Order.
func (p *purchase) Admitted(ctx context.Context, id string) error {
	wallet := p.stamps.wallet
	switch {
	case wallet == nil:
	case p.op == opForOwner: // the pool buys this on the chain by itself
		settle, why := wallet.Charge(ctx, p.atWallet(false), id)
		if p.settleWallet = settle; why != nil && !p.shadow {
			return why
		}
	default:
		if p.expected = p.link.expect(ctx, p.order, id, p.turn()); p.turn() == afterAll {
			return p.checkWallet(ctx) // the purchases before it may have taken the last room
		}
	}
	return nil
}

func (p *purchase) turn() turn {
	switch {
	case p.shadow || p.claim == api.AsksPrice:
		return atOnce
	case p.claim == api.Pays:
		return afterAll
	}
	return afterLike
}

// Follow implements api.Order.
func (*purchase) Follow(api.Response) api.Follow { return api.Follow{Hold: true} }

// Conclude implements api.Order.
func (p *purchase) Conclude(r api.Response, result api.Result) api.Result {
	result, a := concludePurchase(r, result)
	if p.settleWallet != nil {
		p.settleWallet(r)
	}
	if p.expected != nil {
		result = p.learnFromWallet(r, hexText(a.batch), result)
	}
	served := succeeded(r.Status) && result.Outcome == budget.Kept
	unpaid := served && !p.stamps.networks.proves(r.Header)
	result.Unpaid = unpaid && p.claim != api.NoClaim
	// The flag changes when the pool does the opposite of what was expected.
	if p.claim == api.AsksPrice && unpaid || p.asksPrice && p.claim == api.NoClaim && r.Status == http.StatusPaymentRequired {
		p.setServedFree(unpaid)
	}
	return result
}

func (p *purchase) setServedFree(free bool) {
	own := p.stamps.own
	if err := own.SetFlag(context.Background(), p.servedFreeFlag(), free); free || err != nil {
		logs.Throttled(zap.WarnLevel, "the pool served a request that it was expected to answer with its price, so such requests need free room until resume",
			zap.String("budget", own.Budget().Name), zap.String("operation", operationNames[p.op])).Log(err)
	}
}

// concludePurchase returns the result that swarm_connect's answer alone shows.
func concludePurchase(r api.Response, result api.Result) (api.Result, answer) {
	a, _ := readAnswer(r.Body)
	if spentNothing(r, a) {
		result.Outcome = budget.Refunded
	} else if succeeded(r.Status) {
		result.Details = a.details()
	}
	return result, a
}

// details returns what an answer to a purchase adds to the journal.
func (a *answer) details() budget.Details {
	return withDetail(withDetail(nil, reconcile.DetailBatch, hexText(a.batch)), reconcile.DetailTx, hexText(a.tx))
}

// learnFromWallet corrects a result by what became of the purchase at the wallet door.
func (p *purchase) learnFromWallet(r api.Response, batch string, result api.Result) api.Result {
	seen, found := p.link.resolve(p.expected, r.Status, result.Outcome, batch)
	switch wallet := p.stamps.wallet; {
	case found && seen.outcome == budget.Refunded:
		result.Outcome = budget.Refunded
		// A payer needs the pool's own answer, which names the payment.
		if !p.shadow && !carriesPayment(r.Header) {
			result.Instead = seen.why
		}
	case found:
		p.amount, p.depth, p.batch = seen.amount, cmp.Or(seen.depth, p.depth), cmp.Or(batch, seen.batch)
		result.Details = withDetail(p.details(), reconcile.DetailTx, seen.tx)
		if seen.outcome == budget.Kept {
			result.Outcome = budget.Kept
		}
	case result.Outcome == budget.Kept && r.Status != http.StatusAccepted && !wallet.Fleet():
		reportOutside(wallet)
	}
	return result
}

func reportOutside(wallet api.Door) {
	name := wallet.Budget().Name
	logs.Throttled(zap.ErrorLevel, "the pool made a purchase around the wallet door; set its SWARM_BEE_API_URL to that door", zap.String("budget", name)).Log(nil)
	wallet.Report(budget.Event{
		Name: budget.EventOutside, Budget: name, Cause: "around the wallet door",
		Text: fmt.Sprintf("The pool made a purchase that did not pass budget %q, so that budget's limits and its pause do not hold. "+
			"Set the pool's SWARM_BEE_API_URL to the wallet door.", name),
	})
}

// atWallet is a caller's purchase, as the front door puts it to the wallet's budget.
type atWallet struct {
	quote
	// cheapest prices it without the margin that only some pools add.
	cheapest bool
}

func (p *purchase) atWallet(cheapest bool) *atWallet {
	return &atWallet{quote: quote{order: p.order, pricer: p.pricer}, cheapest: cheapest}
}

// Cost implements api.Order.
func (o *atWallet) Cost(unit string) budget.Amount {
	q := o.quote
	if least, _ := q.amounts(q.rate); o.cheapest {
		q.amount = least
	}
	return q.Cost(unit)
}

// Value implements api.Order.
func (o *atWallet) Value(d budget.Dimension) string {
	if d == budget.ByBuyer {
		return buyerCaller
	}
	return o.quote.Value(d)
}

// Conclude implements api.Order.
func (*atWallet) Conclude(r api.Response, result api.Result) api.Result {
	result, _ = concludePurchase(r, result)
	return result
}
