package llm

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/logs"
)

// priceList is a budget's price lines and its price file.
type priceList struct {
	provider *Provider
	lines    map[string]*model
	path     string
	table    atomic.Pointer[map[string]*model]

	// checked is when the file was last compared with version, as time since started.
	checked atomic.Int64
	mu      sync.Mutex
	version os.FileInfo
}

// checkEvery is how old the prices of a call can be.
const checkEvery = 100 * time.Millisecond

var started = time.Now()

func newPriceList(provider *Provider, o *Options, adapting bool) (*priceList, error) {
	l := &priceList{provider: provider, lines: map[string]*model{}, path: o.Prices}
	for name, price := range o.Models {
		l.lines[name] = price.model(name, provider)
	}
	l.table.Store(new(map[string]*model))
	if l.path == "" || adapting {
		return l, nil
	}
	return l, l.read()
}

func (l *priceList) empty() bool { return l.path == "" && len(l.lines) == 0 }

// read loads the file if it has changed. After an error the earlier prices stay.
func (l *priceList) read() error {
	now, err := os.Stat(l.path)
	if err != nil {
		return fmt.Errorf("prices: %w", err)
	}
	if was := l.version; was != nil && os.SameFile(was, now) && was.ModTime().Equal(now.ModTime()) && was.Size() == now.Size() {
		return nil
	}
	if !now.Mode().IsRegular() || now.Size() > maxTableSize {
		return fmt.Errorf("prices: %s must be a file of at most %d MiB", l.path, maxTableSize>>20)
	}
	data, err := os.ReadFile(l.path)
	if err != nil {
		return fmt.Errorf("prices: %w", err)
	}
	l.version = now
	table, err := parseTable(data, l.provider)
	if err != nil {
		return fmt.Errorf("prices: %s: %w", l.path, err)
	}
	l.table.Store(&table)
	return nil
}

// refresh makes calls wait while a changed file is read, so that none is priced by the old one.
func (l *priceList) refresh() {
	due := func() bool { return time.Since(started)-time.Duration(l.checked.Load()) >= checkEvery }
	if l.path == "" || !due() {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !due() {
		return
	}
	if err := l.read(); err != nil {
		logs.Throttled(zap.ErrorLevel, "cannot read the price file again, so the earlier prices stay in force", zap.String("file", l.path)).Log(err)
	}
	l.checked.Store(int64(time.Since(started)))
}

// find returns the model that a request names, or nil.
func (l *priceList) find(name []byte) *model {
	if l.empty() {
		return &model{name: string(name)}
	}
	if m := l.lines[string(name)]; m != nil {
		return m
	}
	l.refresh()
	table := *l.table.Load()
	if m := table[string(name)]; m != nil {
		return m
	}
	// A fine-tuned model, ft:base:owner:suffix:id, has the price of ft:base.
	if parts := strings.SplitN(string(name), ":", 3); len(parts) == 3 && parts[0] == "ft" {
		return l.find([]byte("ft:" + parts[1]))
	}
	return table[l.provider.Name+"/"+string(name)]
}
