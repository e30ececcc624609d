package notify

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	postTimeout  = 30 * time.Second
	trialTimeout = 10 * time.Second
	// longestRetryAfter bounds the wait that a webhook can ask for.
	longestRetryAfter = time.Hour
	// suppressEmbeds is Discord's flag against previews of links.
	suppressEmbeds = 1 << 2
)

// client follows no redirect, which would turn the POST into a GET and pass for a delivery.
var client = &http.Client{
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	Timeout:       postTimeout,
}

// Webhook is an address that events are posted to. Whoever has its URL can post
// there, so logs and errors name it by its number, and the ledger by a digest.
type Webhook struct {
	number int
	id     string
	url    *url.URL
}

// ParseWebhooks checks the URLs of a config, and numbers them from 1.
func ParseWebhooks(urls []string) ([]*Webhook, error) {
	var webhooks []*Webhook
	for i, text := range urls {
		text = strings.TrimSpace(text)
		address, err := url.Parse(text)
		w := &Webhook{number: i + 1, id: digest(text), url: address}
		switch {
		case text == "":
			return nil, fmt.Errorf("notify: the URL of webhook %d is empty (is an environment variable unset?)", w.number)
		case err != nil || address.Scheme != "http" && address.Scheme != "https" || address.Hostname() == "":
			return nil, fmt.Errorf("notify: webhook %d is not an http or https URL; write it like https://hooks.example/abc", w.number)
		case slices.ContainsFunc(webhooks, func(other *Webhook) bool { return other.id == w.id }):
			return nil, fmt.Errorf("notify: webhook %d has the same URL as an earlier one", w.number)
		}
		webhooks = append(webhooks, w)
	}
	return webhooks, nil
}

// message is an event on its way to a webhook.
type message struct {
	// ID is the same for every try, so that a receiver can drop a repeat.
	ID     string           `json:"id"`
	At     time.Time        `json:"at"`
	Event  budget.EventName `json:"event"`
	Budget string           `json:"budget"`
	Limit  string           `json:"limit"`
	Key    string           `json:"key"`
	Text   string           `json:"text"`
}

func messageOf(e budget.Event, now time.Time, serial int) message {
	return message{
		ID: digest(e, now.UnixNano(), serial), At: now.UTC().Truncate(time.Second),
		Event: e.Name, Budget: e.Budget, Limit: e.Limit, Key: e.Key, Text: e.Text,
	}
}

// payload suits all three chat services, as each ignores the members that it does
// not know. Slack and Mattermost show text, and Discord shows content.
type payload struct {
	message
	UnfurlLinks     bool   `json:"unfurl_links"`
	UnfurlMedia     bool   `json:"unfurl_media"`
	Content         string `json:"content"`
	Flags           int    `json:"flags"`
	AllowedMentions struct {
		Parse [0]string `json:"parse"`
	} `json:"allowed_mentions"`
}

// answer is how one post ended.
type answer struct {
	message    message
	status     int
	retryAfter time.Duration
	err        error
}

func (w *Webhook) post(ctx context.Context, m message) *answer {
	a := &answer{message: m}
	body, _ := json.Marshal(payload{message: m, Content: m.Text, Flags: suppressEmbeds}) // it has only plain types
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, w.url.String(), bytes.NewReader(body))
	if err != nil {
		a.err = w.withoutURL(err)
		return a
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "caddy-budget")
	response, err := client.Do(request)
	if err != nil {
		a.err = w.withoutURL(err)
		return a
	}
	defer response.Body.Close()
	// The body is not shown, because it may repeat the URL.
	_, _ = io.CopyN(io.Discard, response.Body, 4096)
	if a.status = response.StatusCode; a.status/100 != 2 {
		a.err = fmt.Errorf("it answered %d %s", a.status, http.StatusText(a.status))
		a.retryAfter = parseRetryAfter(response.Header.Get("Retry-After"))
	}
	return a
}

// parseRetryAfter also takes a fraction of a second, which Discord may send.
func parseRetryAfter(text string) time.Duration {
	if seconds, err := strconv.ParseFloat(text, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, longestRetryAfter.Seconds()) * float64(time.Second))
	}
	if date, err := http.ParseTime(text); err == nil {
		return min(time.Until(date), longestRetryAfter)
	}
	return 0
}

// withoutURL also hides the host, which is the whole secret at some services.
func (w *Webhook) withoutURL(err error) error {
	if failure := new(url.Error); errors.As(err, &failure) {
		err = failure.Err
	}
	return errors.New(strings.NewReplacer(w.url.Host, "its host", w.url.Hostname(), "its host").Replace(err.Error()))
}

// Trial is how a trial message to one webhook ended.
type Trial struct {
	// Webhook is its place in the config, from 1.
	Webhook int
	// Status is 0 if it did not answer.
	Status int
	Err    error
}

// SendTrial posts a trial message to each webhook, once.
func SendTrial(ctx context.Context, webhooks []*Webhook) []Trial {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	m := messageOf(defused(budget.Event{Name: budget.EventTrial, Text: trialText()}), time.Now(), 0)
	trials := make([]Trial, len(webhooks))
	var posts sync.WaitGroup
	for i, w := range webhooks {
		posts.Go(func() {
			a := w.post(ctx, m)
			trials[i] = Trial{Webhook: w.number, Status: a.status, Err: a.err}
		})
	}
	posts.Wait()
	return trials
}
