package budgetkey

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"
	"unicode"

	"github.com/go-json-experiment/json"
)

// Refusal is what the errors that the server chose have in common.
type Refusal struct {
	Code Code
	// Message is the server's sentence, which says what to do. It is safe to print.
	Message string
	// UpgradeURL is where a better tier is on offer, if the server names one.
	UpgradeURL string
}

func (r *Refusal) Error() string { return r.Message }

// RateLimitedError means that the last key was issued too recently.
type RateLimitedError struct {
	Refusal
	RetryAfter time.Duration
}

// QuotaExhaustedError means that too few of today's combos are left.
type QuotaExhaustedError struct {
	Refusal
	// ResetsAt is zero if the quota will not come back.
	ResetsAt time.Time
}

// ExceedsKeyError means that one spend is larger than any key of the tier.
type ExceedsKeyError struct {
	Refusal
	MaxCombos int64
}

// RejectedError is any other refusal, such as of a licence. Waiting does not help.
type RejectedError struct{ Refusal }

// OfflineError means that the server gave no usable answer in time.
type OfflineError struct{ Cause error }

func (e *OfflineError) Error() string {
	return fmt.Sprintf("No budget key could be fetched, and this work needs one. Check the network connection and try again. (%v)", e.Cause)
}

func (e *OfflineError) Unwrap() error { return e.Cause }

// ClockError means that this machine's clock is so far ahead of the server's
// that a new key has already expired.
type ClockError struct{ Ahead time.Duration }

func (e *ClockError) Error() string {
	return fmt.Sprintf("This machine's clock is about %s ahead of the server's, so budget keys arrive expired. Set the clock right and try again.",
		e.Ahead.Round(time.Second))
}

// errorOf reads an answer that is not a key. One without a code comes from
// something in between, such as a proxy or a captive portal.
func errorOf(status int, body []byte) error {
	var p Problem
	if json.Unmarshal(body, &p) != nil || p.Code == "" || p.Detail == "" {
		return &OfflineError{fmt.Errorf("the server answered %d %s", status, http.StatusText(status))}
	}
	r := Refusal{Code: Code(printable(string(p.Code))), Message: printable(p.Detail), UpgradeURL: printable(p.UpgradeURL)}
	switch {
	case status >= http.StatusInternalServerError:
		return &OfflineError{errors.New(r.Message)}
	case p.Code == CodeRateLimited:
		return &RateLimitedError{r, time.Duration(p.RetryAfter) * time.Second}
	case p.Code == CodeQuotaExhausted:
		resetsAt, _ := time.Parse(time.RFC3339, p.ResetsAt) // zero if there is none
		return &QuotaExhaustedError{r, resetsAt}
	case p.Code == CodeCombosExceedKey && p.MaxCombos != nil:
		return &ExceedsKeyError{r, *p.MaxCombos}
	}
	return &RejectedError{r}
}

// printable keeps a refusal, which is not signed, from steering a terminal.
func printable(text string) string {
	return strings.Map(func(c rune) rune {
		if unicode.IsGraphic(c) {
			return c
		}
		return unicode.ReplacementChar
	}, text)
}

// holdsFor reports whether err, the answer to a spend of asked, answers a spend of n too.
func holdsFor(err error, asked, n int64) bool {
	if exceeds, ok := errors.AsType[*ExceedsKeyError](err); ok {
		return n > exceeds.MaxCombos
	}
	if _, ok := errors.AsType[*QuotaExhaustedError](err); ok {
		return n >= asked
	}
	return err != nil
}
