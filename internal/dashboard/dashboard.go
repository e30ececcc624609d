// Package dashboard serves the operator's read-only page. The server draws all
// of it, at whatever path it is asked for, and the page's script only fetches
// its own URL again. So it needs no other route, and loads nothing from elsewhere.
package dashboard

import (
	"bytes"
	"context"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"html/template"
	"net/http"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

var (
	//go:embed *.html
	sources embed.FS
	//go:embed style.css
	style string
	//go:embed refresh.js
	script string

	templates = template.Must(template.New("").Funcs(template.FuncMap{
		"style":    func() template.CSS { return template.CSS(style) },
		"script":   func() template.JS { return template.JS(script) },
		"count":    count,
		"plural":   plural,
		"figure":   figure,
		"quantity": quantity,
	}).ParseFS(sources, "*.html"))

	policy = "default-src 'none'; style-src " + digest(style) + "; script-src " + digest(script) +
		"; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
)

func digest(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

const (
	// A page that took longer than cheap to draw is reused for rest times that excess,
	// so that however many people watch, a large ledger is left to its requests.
	cheap = 250 * time.Millisecond
	rest  = 9
	// maxReuse keeps even the costliest page from hiding trouble for long.
	maxReuse = 10 * time.Second
	// maxDrawings is how many different pages are kept for reuse.
	maxDrawings = 32
)

// Dashboard is an http.Handler. It must not be copied.
type Dashboard struct {
	// Consult calls ask with the running config's console, and keeps its store open meanwhile.
	Consult func(ask func(*operator.Console, budget.Store) error) error

	mu       sync.Mutex
	drawings map[string]*drawing // by query
}

// drawing is a page as it was last drawn.
type drawing struct {
	mu      sync.Mutex
	status  int
	body    []byte
	goodFor time.Time // requests that arrive before this share it
}

func (d *Dashboard) drawingFor(query string) *drawing {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.drawings[query] == nil {
		if d.drawings == nil || len(d.drawings) >= maxDrawings {
			d.drawings = map[string]*drawing{}
		}
		d.drawings[query] = new(drawing)
	}
	return d.drawings[query]
}

func (d *Dashboard) draw(r *http.Request) (status int, body []byte) {
	arrived, last := time.Now(), d.drawingFor(r.URL.RawQuery)
	last.mu.Lock()
	defer last.mu.Unlock()
	if arrived.Before(last.goodFor) {
		return last.status, last.body
	}
	started, p := time.Now(), newPage(r.URL.Query())
	err := d.Consult(func(console *operator.Console, store budget.Store) error {
		return p.load(context.WithoutCancel(r.Context()), console, store)
	})
	last.status, last.body = render("page", p.explain(err), p)
	last.goodFor = started
	if excess := time.Since(started) - cheap; excess > 0 && err == nil {
		last.goodFor = time.Now().Add(min(rest*excess, maxReuse))
	}
	return last.status, last.body
}

func render(name string, status int, data any) (int, []byte) {
	var body bytes.Buffer
	if err := templates.ExecuteTemplate(&body, name, data); err != nil {
		return http.StatusInternalServerError, []byte("The budget dashboard cannot be drawn: " + template.HTMLEscapeString(err.Error()))
	}
	return status, body.Bytes()
}

func (d *Dashboard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "The budget dashboard is read-only.", http.StatusMethodNotAllowed)
		return
	}
	status, body := d.draw(r)
	send(w, status, body)
}

// Forbid answers a request that has no authenticated user.
func Forbid(w http.ResponseWriter) {
	status, body := render("forbidden", http.StatusForbidden, nil)
	send(w, status, body)
}

func send(w http.ResponseWriter, status int, body []byte) {
	h := w.Header()
	h.Set("Content-Type", "text/html; charset=utf-8")
	h.Set("Content-Security-Policy", policy)
	h.Set("Cache-Control", "no-store")
	h.Set("Referrer-Policy", "no-referrer")
	h.Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write(body) // the reader has gone
}
