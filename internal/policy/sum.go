package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/pick"
)

// sum is a cost or settle line: products of numbers and placeholders, added up.
type sum [][]placeholder

const plus = "+"

func (c *compiler) sum(words []string, when phase) (s sum, err error) {
	for i, word := range words {
		if word == plus && (i == 0 || i == len(words)-1 || words[i-1] == plus) {
			return nil, errors.New("a + needs a number or a placeholder on each side")
		}
		if i == 0 || word == plus {
			s = append(s, nil)
		}
		if word == plus {
			continue
		}
		factor, err := c.factor(word, when)
		if err != nil {
			return nil, err
		}
		s[len(s)-1] = append(s[len(s)-1], factor)
	}
	return s, nil
}

func (c *compiler) factor(word string, when phase) (placeholder, error) {
	if !strings.HasPrefix(word, "{") {
		if err := new(budget.Sum).Times(word); err != nil {
			return placeholder{}, fmt.Errorf("the factor %q %w; list numbers and placeholders to multiply them, and put + between products", word, err)
		}
		return placeholder{literal: word}, nil
	}
	p, err := c.placeholder(word, when)
	if when == onRequest {
		c.Costs = append(c.Costs, p.name)
	}
	if p.source == fromResponseBody && !slices.Contains(c.picks, p.field) {
		if c.picks = append(c.picks, p.field); len(c.picks) > pick.MaxPaths {
			err = fmt.Errorf("a budget can read at most %d members of a response", pick.MaxPaths)
		}
	}
	return p, err
}

// reads reports whether a factor comes from that source.
func (s sum) reads(from source) bool {
	return slices.ContainsFunc(s, func(product []placeholder) bool {
		return slices.ContainsFunc(product, func(p placeholder) bool { return p.source == from })
	})
}

func (s sum) evaluate(value func(placeholder) (string, error)) (budget.Amount, error) {
	var total budget.Sum
	for _, product := range s {
		for _, factor := range product {
			text, err := value(factor)
			if err != nil {
				return 0, err
			}
			if err := total.Times(text); err != nil {
				return 0, fmt.Errorf("%s %w, and its cost depends on it", factor.describe(), err)
			}
		}
		total.Plus()
	}
	return total.Total(), nil
}
