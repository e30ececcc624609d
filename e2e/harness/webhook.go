package harness

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"sync"
)

// WebhookSecret is the part of a Webhook's URL that must be shown nowhere.
const WebhookSecret = "T0-B0-s3cret"

// Notification is a message that a Webhook has accepted.
type Notification struct{ Event, Budget, Limit, Key, Text string }

// Webhook stands in for a chat service, and accepts only what Slack and Discord both would.
type Webhook struct {
	URL string

	t        T
	mu       sync.Mutex
	failing  http.HandlerFunc
	tries    int
	received []Notification
}

// NewWebhook starts one.
func NewWebhook(t T) *Webhook {
	h := &Webhook{t: t}
	h.URL = "http://" + Serve(t, h.serve) + "/services/" + WebhookSecret
	return h
}

func (h *Webhook) serve(w http.ResponseWriter, r *http.Request) {
	var message struct {
		Notification
		Content string
	}
	err := json.NewDecoder(r.Body).Decode(&message)
	h.mu.Lock()
	h.tries++
	answer := h.failing
	switch {
	case answer != nil:
	case err != nil || r.Method != http.MethodPost || r.Header.Get("Content-Type") != "application/json" ||
		message.Text == "" || message.Content == "" || len(message.Content) > 2000:
		answer = func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadRequest) }
	default:
		h.received = append(h.received, message.Notification)
		answer = func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) }
	}
	h.mu.Unlock()
	answer(w, r)
}

// Fail has answer serve every post, and accepts none. Nil ends that.
func (h *Webhook) Fail(answer http.HandlerFunc) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failing = answer
}

// Tries returns how many posts there have been, accepted or not.
func (h *Webhook) Tries() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.tries
}

// Received returns the accepted messages, oldest first.
func (h *Webhook) Received() []Notification {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.received)
}

// String returns the event, budget and limit, as far as they are set: "refusing wallet ceiling".
func (n Notification) String() string {
	return strings.TrimSpace(n.Event + " " + n.Budget + " " + n.Limit)
}

// Wait returns the first message whose String is what, once there is one.
func (h *Webhook) Wait(what string) (found Notification) {
	h.t.Helper()
	Eventually(h.t, "the notification "+what, func() bool {
		received := h.Received()
		i := slices.IndexFunc(received, func(n Notification) bool { return n.String() == what })
		if i >= 0 {
			found = received[i]
		}
		return i >= 0
	})
	return found
}

// Want waits for these messages, and checks that there are no others and no repeats.
func (h *Webhook) Want(want ...string) {
	h.t.Helper()
	for _, what := range want {
		h.Wait(what)
	}
	var got []string
	for _, n := range h.Received() {
		got = append(got, n.String())
	}
	if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		h.t.Errorf("the webhook got %q, want %q", got, want)
	}
}
