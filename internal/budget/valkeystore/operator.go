package valkeystore

import (
	"context"
	"fmt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// command applies an operator's command to a budget, in two messages. The first
// finds the budget's time for the journal, and the standing of c if there is one.
// The second holds the steps that write adds. The server may apply that one after
// we have stopped waiting, so its error says so.
func (s *Store) command(name string, c *budget.Charge, write func(m *message, at budget.Micros), read func(*reply)) error {
	l, err := s.lane(name)
	if err != nil {
		return err
	}
	var at budget.Micros
	var given budget.Charge
	if c != nil {
		given = *c
	}
	declare := func(m *message) {
		if c != nil {
			m.counter(m.tableOf(c.Limit), c.Key, c.Revealed)
		}
	}
	look := func(r *reply) {
		if at = r.clock.Wall; c != nil {
			*c = given
			c.Cost = 0
			r.judge(c)
			c.Cost = given.Cost
		}
	}
	if err := l.do(declare, look); err != nil {
		return err
	}
	if err := l.do(func(m *message) {
		declare(m)
		write(m, at)
	}, func(r *reply) {
		if look(r); read != nil {
			read(r)
		}
	}); err != nil {
		return fmt.Errorf("%w; the change may still take effect, so look before you repeat it", err)
	}
	return nil
}

// Grant implements budget.Store.
func (s *Store) Grant(_ context.Context, c *budget.Charge, id string) (granted bool, _ error) {
	if err := c.Limit.NeedUse(); err != nil {
		return false, err
	}
	var result int
	err := s.command(c.Limit.Budget, c, func(m *message, at budget.Micros) {
		grant := func() {
			if c.Cost > 0 {
				t := m.tableOf(c.Limit)
				if mayShare(c) {
					m.inherit(t, c.Key, c.Revealed)
				}
				m.step(stepGrant).count(m.counter(t, c.Key, c.Revealed))
				m.steps.amount(c.Cost)
			}
			m.record(c.GrantEntry(at, id))
		}
		if id == "" {
			grant()
		} else {
			result = m.swapMemo(memoCaller+budget.GrantMemo(id), "", "1", 0, grant)
		}
	}, func(r *reply) { granted = id == "" || r.results[result] != "" })
	return granted, err
}

// Reset implements budget.Store.
func (s *Store) Reset(_ context.Context, c *budget.Charge) error {
	if err := c.Limit.NeedUse(); err != nil {
		return err
	}
	shares := mayShare(c) // by the config: an amount that is set now may be unset later
	return s.command(c.Limit.Budget, c, func(m *message, at budget.Micros) {
		t := m.tableOf(c.Limit)
		m.step(stepClear).count(m.counter(t, c.Key, ""))
		if m.steps.flag(shares); shares {
			m.counter(t, budget.OverflowKey, "")
		}
		m.record(c.Entry(at, budget.ActionReset, c.Standing.Used))
	}, nil)
}

// SetAmount implements budget.Store.
func (s *Store) SetAmount(_ context.Context, c *budget.Charge, amount *budget.Amount) error {
	if err := c.Limit.NeedCounters(); err != nil {
		return err
	}
	return s.command(c.Limit.Budget, c, func(m *message, at budget.Micros) {
		t := m.tableOf(c.Limit)
		if amount != nil && mayShare(c) {
			m.inherit(t, c.Key, c.Revealed)
		}
		m.setAmount(t, c.Key, amount)
		m.record(c.SetEntry(at, amount))
	}, nil)
}

func (m *message) setAmount(t *table, key string, amount *budget.Amount) {
	p := m.step(stepAmount)
	p.count(m.counter(t, key, ""))
	var value packer
	if amount != nil {
		value.amount(*amount)
	}
	p.text(string(value))
}

// SetPaused implements budget.Store.
func (s *Store) SetPaused(_ context.Context, name string, paused bool) error {
	return s.command(name, nil, func(m *message, at budget.Micros) { m.setPaused(at, paused) }, nil)
}

func (m *message) setPaused(at budget.Micros, paused bool) {
	if paused {
		m.setState(fieldPaused, "1")
	} else {
		m.setState(fieldPaused, "")
	}
	m.record(budget.PauseEntry(at, m.lane.name, paused))
}

// Record implements budget.Store.
func (s *Store) Record(_ context.Context, e *budget.Entry) error {
	return s.command(e.Budget, nil, func(m *message, at budget.Micros) {
		if e.At == 0 {
			e.At = at
		}
		m.record(*e)
	}, nil)
}
