package harness

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"
)

// Metrics maps each series, spelled as in a scrape, to its value.
type Metrics map[string]float64

// Scrape reads the metrics at url.
func Scrape(t T, url string) Metrics {
	t.Helper()
	response := Send(context.Background(), http.MethodGet, url, "")
	if response.Status != http.StatusOK {
		t.Fatalf("scraping %s: %v", url, response)
	}
	metrics := Metrics{}
	for line := range strings.Lines(response.Body) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		space := strings.LastIndexByte(line, ' ')
		value, err := strconv.ParseFloat(strings.TrimSpace(line[space+1:]), 64)
		if err != nil || space < 0 {
			t.Fatalf("%s has the line %q, which is no metric", url, line)
		}
		metrics[line[:space]] = value
	}
	return metrics
}

// Metrics scrapes the admin endpoint. After a failed reload that one belongs to
// the dead config; use Scrape on a site with the metrics directive then.
func (c *Caddy) Metrics() Metrics {
	c.t.Helper()
	return Scrape(c.t, c.AdminURL+"/metrics")
}

// Select returns the series of one metric that have all labels, given as "name=value".
func (m Metrics) Select(name string, labels ...string) Metrics {
	pairs := make([]string, len(labels))
	for i, label := range labels {
		label, value, _ := strings.Cut(label, "=")
		pairs[i] = fmt.Sprintf(",%s=%q", label, value)
	}
	selected := Metrics{}
	for series, value := range m {
		if metric, rest, _ := strings.Cut(series, "{"); metric == name && containsAll(","+rest, pairs) {
			selected[series] = value
		}
	}
	return selected
}

// Sum adds up what Select returns.
func (m Metrics) Sum(name string, labels ...string) float64 {
	var sum float64
	for _, value := range m.Select(name, labels...) {
		sum += value
	}
	return sum
}
