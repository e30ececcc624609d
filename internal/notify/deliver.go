package notify

import (
	"context"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// A queue holds maxQueued messages, for maxAge each. Past either, the oldest is dropped.
	maxQueued = 500
	maxAge    = 3 * 24 * time.Hour
	// leaseTime is for how long other gateways leave a queue alone while one posts
	// from it. The lease is renewed at least every pollEvery.
	leaseTime = 3 * pollEvery
	// The wait after a failure doubles from firstRetry to longestRetry, unless the
	// webhook asks for a longer one.
	firstRetry   = time.Second
	longestRetry = time.Minute
)

// queue is what one webhook has yet to get, oldest first.
type queue struct {
	Messages []message `json:"messages"`
	// NotBefore is the end of a lease, or of the wait after a failure.
	NotBefore time.Time `json:"not_before"`
	Failures  int       `json:"failures,omitempty"`
}

func (q *queue) push(m message) { q.Messages = append(q.Messages, m) }

func (q *queue) ready(now time.Time) bool {
	// A wait that is longer than any we set is from a clock that was wrong.
	return len(q.Messages) > 0 && (!now.Before(q.NotBefore) || q.NotBefore.Sub(now) > longestRetryAfter)
}

// note takes a delivered message off the queue, or makes the queue wait.
func (q *queue) note(a *answer, now time.Time) {
	if a.err == nil {
		q.Messages = slices.DeleteFunc(q.Messages, func(m message) bool { return m.ID == a.message.ID })
		q.NotBefore, q.Failures = time.Time{}, 0
		return
	}
	q.NotBefore = now.Add(max(min(firstRetry<<min(q.Failures, 10), longestRetry), a.retryAfter)).UTC()
	q.Failures++
}

// trim returns how many messages it dropped.
func (q *queue) trim(now time.Time) int {
	before := len(q.Messages)
	q.Messages = slices.DeleteFunc(q.Messages[max(before-maxQueued, 0):], func(m message) bool { return now.Sub(m.At) > maxAge })
	return before - len(q.Messages)
}

// sender posts to one webhook, one message at a time.
type sender struct {
	webhook *Webhook
	// direct holds the messages that cannot wait for the ledger.
	direct queue
	// posting is set while a message is on its way, and fromRecord if that is the record's.
	posting    chan *answer
	fromRecord bool
	// unrecorded is an answer that the record does not have yet.
	unrecorded *answer
}

func (n *Notifier) post(s *sender, m message, fromRecord bool) {
	posting, webhook := make(chan *answer, 1), s.webhook
	s.posting, s.fromRecord = posting, fromRecord
	go func() {
		posting <- webhook.post(context.Background(), m)
		select {
		case n.answered <- struct{}{}:
		default:
		}
	}()
}

// wait returns once the message on its way, if any, has been answered.
func (s *sender) wait(ctx context.Context) {
	if s.posting != nil {
		select {
		case a := <-s.posting:
			s.posting <- a
		case <-ctx.Done():
		}
	}
}

func (n *Notifier) sender(w *Webhook) *sender {
	if n.senders == nil {
		n.senders = map[string]*sender{}
	}
	if n.senders[w.id] == nil {
		n.senders[w.id] = new(sender)
	}
	n.senders[w.id].webhook = w
	return n.senders[w.id]
}

// collectAnswers reports whether any post has ended.
func (n *Notifier) collectAnswers(c *Config, now time.Time) (news bool) {
	for _, s := range n.senders {
		select {
		case a := <-s.posting:
			if s.posting = nil; s.fromRecord {
				s.unrecorded = a
			} else {
				s.direct.note(a, now)
			}
			news = true
			if a.err != nil {
				c.Log.Warn("a notification was not delivered, and will be tried again", zap.Int("webhook", s.webhook.number), zap.Error(a.err))
			}
		default:
		}
	}
	return news
}

// schedule enters the senders' answers in the record, and leases the queues that
// are ready. It returns the message that each sender is to post.
func (n *Notifier) schedule(u *update) map[*sender]message {
	starts := map[*sender]message{}
	for _, w := range u.config.Webhooks {
		s, q := n.sender(w), u.queue(w)
		if s.unrecorded != nil {
			q.note(s.unrecorded, u.now)
		}
		switch {
		case n.closed:
			q.Messages = append(q.Messages, s.direct.Messages...)
		case s.posting != nil:
			if s.fromRecord {
				q.NotBefore = u.now.Add(leaseTime).UTC()
			}
		case q.ready(u.now) && len(s.direct.Messages) == 0:
			starts[s], q.NotBefore = q.Messages[0], u.now.Add(leaseTime).UTC()
		}
	}
	for _, q := range u.Queues {
		u.dropped += q.trim(u.now)
	}
	maps.DeleteFunc(u.Queues, func(_ string, q *queue) bool { return len(q.Messages) == 0 })
	return starts
}

// scheduled starts the posts that schedule chose, once the record is saved.
func (n *Notifier) scheduled(u *update, starts map[*sender]message) {
	waiting := 0
	for _, w := range u.config.Webhooks {
		s := n.sender(w)
		s.unrecorded, waiting = nil, waiting+len(u.queue(w).Messages)
		if m, ok := starts[s]; ok {
			n.post(s, m, true)
		}
	}
	n.waiting.Store(int64(waiting))
	if u.dropped > 0 {
		u.config.Log.Error("notifications were dropped, because a webhook has not taken them for too long", zap.Int("count", u.dropped))
	}
}

// tellDirectly tells an event without the ledger.
func (n *Notifier) tellDirectly(c *Config, e budget.Event, now time.Time) {
	e = defused(e)
	announce(c, e)
	for _, w := range c.Webhooks {
		n.sender(w).direct.push(messageOf(e, now, 0))
	}
}

func (n *Notifier) sendDirect(c *Config, now time.Time) {
	for _, w := range c.Webhooks {
		s := n.sender(w)
		if s.direct.trim(now); !n.closed && s.posting == nil && s.direct.ready(now) {
			n.post(s, s.direct.Messages[0], false)
		}
	}
}
