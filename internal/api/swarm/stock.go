package swarm

import (
	"encoding/json"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// This file guards the pool's routes that spend nothing themselves, but start
// purchases or show batch ids. An id is all that anyone needs to use a stamp.

// Link implements api.Linker.
func (p *poolAPI) Link(own api.Door, _ []api.Door) error {
	b := own.Budget()
	p.hidesIDs = !b.Shadow && (b.ListsAllowances || limitsMoreThanCeiling(b))
	return nil
}

var (
	errStockHidden   = forbidden("The ids of the pool's stamps are not public. Ask for a stamp with POST /api/v1/pool/acquire.")
	errListHidden    = forbidden("The list of all stamps is not public. Add ?wallet= and your address to see those that you paid for.")
	errCheckUnsigned = forbidden("This route starts purchases, so it needs an admin's signature in the header X-Debug-Signature.")
	errCheckRunning  = &refusal.Refusal{
		Status: http.StatusConflict, Code: refusal.RouteForbidden,
		Message: "A check of the pool is under way. Try again when it has ended.",
	}
)

// Screen implements api.Screener.
func (p *poolAPI) Screen(r api.Request) (done func(), err error) {
	switch op := p.find(r.Method, r.Path).op; {
	case op == opPoolCheck && !isSigned(r.Header):
		return nil, errCheckUnsigned
	case op == opPoolCheck && !p.checking.CompareAndSwap(false, true):
		return nil, errCheckRunning
	case op == opPoolCheck:
		return func() { p.checking.Store(false) }, nil
	case op == opPoolStock && p.hidesIDs:
		return nil, errStockHidden
	case op == opListStamps && p.hidesIDs:
		if query, _ := url.ParseQuery(r.Query); query.Get("wallet") == "" {
			return nil, errListHidden
		}
	}
	return nil, nil
}

// isSigned reports whether a request has a header with a signature. The pool verifies it.
func isSigned(header http.Header) bool {
	for name, values := range header {
		if strings.HasSuffix(name, "-Signature") && strings.Join(values, "") != "" {
			return true
		}
	}
	return false
}

// Edit implements api.Editor.
func (p *poolAPI) Edit(r api.Request, body []byte, standing api.Standing) ([]byte, error) {
	switch op := p.find(r.Method, r.Path).op; {
	case op == opPoolStatus:
		add := statusAdditions{budget: standing.Left(), errors: standing.Troubles(), blankIDs: p.hidesIDs}
		if merged, err := add.merge(body); err == nil {
			return merged, nil
		}
		return withoutIDs(body), nil
	case op == opPoolCheck:
		return withoutIDs(body), nil
	case op == opListStamps && p.hidesIDs:
		return paidStampsOnly(body)
	}
	return body, nil
}

// quotedID matches a batch id, whole or as the pool shortens it. The start of an
// id is enough to find the rest on the chain.
var quotedID = regexp.MustCompile(`[0-9a-fA-F]{64,}|[0-9a-fA-F]{16,}\.\.\.|(")[0-9a-f]{16}(")`)

func withoutIDs(text []byte) []byte { return quotedID.ReplaceAll(text, []byte("${1}(batch id)${2}")) }

// paidStampsOnly cuts a list of stamps down to those that only their payer can use, and
// those that have no id yet. The pool's own filter by wallet leaves its stock in the list.
func paidStampsOnly(body []byte) ([]byte, error) {
	var list struct {
		Stamps []json.RawMessage `json:"stamps"`
		Count  int               `json:"total_count"`
	}
	if err := json.Unmarshal(body, &list); err != nil {
		return nil, err
	}
	list.Stamps = slices.DeleteFunc(append([]json.RawMessage{}, list.Stamps...), func(raw json.RawMessage) bool {
		var stamp struct{ AccessMode, BatchID string }
		err := json.Unmarshal(raw, &stamp)
		pending := stamp.BatchID == "" && !quotedID.Match(raw)
		return err != nil || stamp.AccessMode != "owned" && !pending
	})
	list.Count = len(list.Stamps)
	return json.Marshal(list)
}
