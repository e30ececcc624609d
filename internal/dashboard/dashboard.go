// Package dashboard serves the operator's read-only page. The server draws all
// of it, at whatever URL it is asked for, and the page's script only fetches
// that URL again. So it needs no other route, and loads nothing from elsewhere.
package dashboard

import (
	"bytes"
	"context"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"html/template"
	"net/http"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/operator"
)

var (
	//go:embed page.html
	pageSource string
	//go:embed style.css
	style string
	//go:embed refresh.js
	script string

	page = template.Must(template.New("page").Funcs(template.FuncMap{
		"style":  func() template.CSS { return template.CSS(style) },
		"script": func() template.JS { return template.JS(script) },
		"text":   operator.Printable,
		"figure": figure,
		"count":  count,
	}).Parse(pageSource))

	policy = "default-src 'none'; style-src " + digest(style) + "; script-src " + digest(script) +
		"; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
)

func digest(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// An overview that took longer than cheap is reused for rest times that excess,
// so that however many people watch, a large ledger is left to its requests.
const (
	cheap = 50 * time.Millisecond
	rest  = 9
)

// Dashboard is an http.Handler. It must not be copied.
type Dashboard struct {
	// Load returns the present state.
	Load func(context.Context) (*operator.Overview, error)

	mu       sync.Mutex
	overview *operator.Overview
	err      error
	goodFor  time.Time // requests that arrive before this share the overview
}

func (d *Dashboard) load(ctx context.Context) (*operator.Overview, error) {
	arrived := time.Now()
	d.mu.Lock()
	defer d.mu.Unlock()
	if !arrived.Before(d.goodFor) {
		started := time.Now()
		d.overview, d.err = d.Load(context.WithoutCancel(ctx))
		d.goodFor = started
		if excess := time.Since(started) - cheap; excess > 0 && d.err == nil {
			d.goodFor = time.Now().Add(rest * excess)
		}
	}
	return d.overview, d.err
}

func (d *Dashboard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "The budget dashboard is read-only.", http.StatusMethodNotAllowed)
		return
	}
	status, v := http.StatusOK, downView()
	// The cause is in the log. It may name a file or a server, and the page may be open to all.
	if overview, err := d.load(r.Context()); err != nil {
		status = http.StatusServiceUnavailable
	} else {
		v = newView(overview, r.URL.Query())
	}
	var body bytes.Buffer
	if err := page.Execute(&body, v); err != nil {
		http.Error(w, "The budget dashboard cannot be drawn: "+err.Error(), http.StatusInternalServerError)
		return
	}
	h := w.Header()
	h.Set("Content-Type", "text/html; charset=utf-8")
	h.Set("Content-Security-Policy", policy)
	h.Set("Cache-Control", "no-store")
	h.Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write(body.Bytes()) // the reader has gone
}
