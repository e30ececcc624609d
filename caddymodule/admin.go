package caddymodule

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	_ "github.com/caddy-budget/caddy-budget/internal/cli" // the commands that call these routes
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/meter"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

func init() { caddy.RegisterModule(AdminAPI{}) }

// AdminAPI serves the routes under /budget/ on Caddy's admin endpoint, which
// show and steer the budgets of the running config. It needs no config.
type AdminAPI struct{}

// CaddyModule implements caddy.Module.
func (AdminAPI) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.budget", New: func() caddy.Module { return new(AdminAPI) }}
}

// Routes implements caddy.AdminRouter.
func (AdminAPI) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{{Pattern: operator.RoutePrefix, Handler: caddy.AdminHandlerFunc(serveAdmin)}}
}

// backupVerb stands for the one route whose answer is not JSON.
var backupVerb = operator.Verb{Name: "backup", Method: http.MethodGet}

func serveAdmin(w http.ResponseWriter, r *http.Request) error {
	verbs := append(slices.Clone(operator.Verbs), backupVerb)
	i := slices.IndexFunc(verbs, func(v operator.Verb) bool { return operator.RoutePrefix+v.Name == strings.TrimSuffix(r.URL.Path, "/") })
	if i < 0 {
		var routes []string
		for _, verb := range verbs {
			routes = append(routes, verb.Method+" "+operator.RoutePrefix+verb.Name)
		}
		return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: fmt.Errorf("there is no such route; the routes are %s", strings.Join(routes, ", "))}
	}
	verb := verbs[i]
	if r.Method != verb.Method {
		w.Header().Set("Allow", verb.Method)
		return caddy.APIError{HTTPStatus: http.StatusMethodNotAllowed, Err: fmt.Errorf("%s%s takes only %s", operator.RoutePrefix, verb.Name, verb.Method)}
	}
	app, err := activeApp()
	if err != nil && caddy.Exiting() {
		// A 404 would make a client give up a grant that it should send again.
		return caddy.APIError{HTTPStatus: http.StatusServiceUnavailable, Err: errors.New("the gateway is stopping; try again once it has restarted")}
	}
	if err != nil {
		return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: err}
	}
	var pages iter.Seq[operator.Answer]
	if err := app.consult(func(console *operator.Console, store budget.Store) (err error) {
		if verb.Name == backupVerb.Name {
			return serveBackup(w, r, store)
		}
		pages, err = verb.Answer(console, store, r)
		return err
	}); err != nil {
		return caddy.APIError{HTTPStatus: operator.StatusOf(err), Err: err}
	}
	if pages == nil {
		return nil
	}
	w.Header().Set("Content-Type", "application/json")
	for page := range pages {
		if err := json.NewEncoder(w).Encode(page); err != nil {
			return err
		}
	}
	return nil
}

func serveBackup(w http.ResponseWriter, r *http.Request, store budget.Store) error {
	w.Header().Set("Content-Type", "application/octet-stream")
	body := &watchedWriter{w: w}
	err := operator.Backup(r.Context(), store, body)
	if err != nil && body.began {
		// The 200 has gone out. Only a broken connection tells the client that its copy is short.
		logs.Logger().Error("a backup was cut short", zap.Error(err))
		panic(http.ErrAbortHandler)
	}
	return err
}

type watchedWriter struct {
	w     http.ResponseWriter
	began bool
}

func (ww *watchedWriter) Write(p []byte) (int, error) {
	ww.began = true
	return ww.w.Write(p)
}

func (a *App) newConsole() *operator.Console {
	return operator.NewConsole(a.Budgets(), operator.Options{
		Now: time.Now, Retain: cmp.Or(time.Duration(a.Retain), budget.DefaultRetain), Activity: meter.ActivityOf, Notify: a.watchers.trial,
	})
}

// consult puts a question to the app's console, and keeps the store open meanwhile.
func (a *App) consult(ask func(*operator.Console, budget.Store) error) error {
	store, err := a.ledger.acquire()
	if err != nil {
		return err
	}
	defer a.ledger.release()
	return ask(a.console(), store)
}

var _ caddy.AdminRouter = AdminAPI{}
