package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"time"
)

const (
	// customer is the key whose balance and plan the operator changes.
	customer       = "https://customer.example"
	configuredPlan = 5
	// eachGrant is less than the load spends between two grants, so the balance often runs out.
	eachGrant = 2
)

// An operator tops up the prepaid door's balance as a payment webhook would,
// often twice with one id, and changes the amount at the plans door.
type operator struct {
	*gateway
	random        *rand.Rand
	balance, plan *counter
	// The grants have the ids 1 to grants. All but the last were answered.
	grants int64
	// amounts holds what the plan may be now: the amount last confirmed, and one that got no answer.
	amounts []int64
}

func newOperator(g *gateway) *operator {
	return &operator{
		gateway: g, random: rand.New(rand.NewPCG(g.random.Uint64(), 0)),
		balance: g.door("prepaid").counters[0], plan: g.door("plans").counters[0], amounts: []int64{configuredPlan * unit},
	}
}

// work changes amounts until the load stops or a change gets no answer.
func (o *operator) work(running context.Context) {
	for answered := true; answered && running.Err() == nil; time.Sleep(5 * time.Millisecond) {
		switch n := o.random.IntN(3); {
		case n == 0 || o.grants == 0:
			o.grants++
			o.report.grants++
			o.balance.amount += eachGrant * unit
			answered = o.grant(o.grants)
		case n == 1:
			o.report.repeats++
			answered = o.grant(between(o.random, 1, o.grants))
		default:
			o.report.sets++
			answered = o.setPlan()
		}
	}
}

func (o *operator) grant(id int64) (answered bool) {
	return o.post("grant", fmt.Sprintf(`{"budget":"prepaid","limit":"balance","key":%q,"amount":%d,"id":"payment-%d"}`, customer, eachGrant, id))
}

// setPlan mostly raises the plan a little, and sometimes blocks the customer or returns it to the config.
func (o *operator) setPlan() (answered bool) {
	amount := o.plan.amount/unit + between(o.random, 1, 4)
	text := strconv.FormatInt(amount, 10)
	switch o.random.IntN(6) {
	case 0:
		amount, text = 0, "0"
	case 1:
		amount, text = configuredPlan, "null"
	}
	o.plan.amount, o.amounts = max(o.plan.amount, amount*unit), append(o.amounts, amount*unit)
	if answered = o.post("set", fmt.Sprintf(`{"budget":"plans","limit":"plan","key":%q,"amount":%s}`, customer, text)); answered {
		o.amounts = []int64{amount * unit}
	}
	return answered
}

func (o *operator) post(action, body string) (answered bool) {
	r := o.caddy.Admin(http.MethodPost, "/budget/"+action, body)
	if r.Status != 0 && r.Status != http.StatusOK && r.Status != http.StatusServiceUnavailable { // which a stopping gateway answers
		o.t.Errorf("%s %s got %v", action, body, r)
	}
	return r.Status == http.StatusOK
}

// check runs after a restart. It sends the last grant again, as its sender cannot
// know whether it arrived. Then each grant must have counted exactly once.
func (o *operator) check() {
	if o.grants > 0 && !o.grant(o.grants) {
		o.violation("a repeated grant got no answer")
	}
	if _, amount := o.standing(o.door("prepaid"), o.balance); amount != o.balance.amount {
		o.violation("%d grants of %d add up to %d", o.grants, eachGrant, amount/unit)
	}
	_, amount := o.standing(o.door("plans"), o.plan)
	if !slices.Contains(o.amounts, amount) {
		o.violation("the plan is %d, but was set to one of %v (in millionths)", amount, o.amounts)
	}
	o.amounts = []int64{amount}
}
