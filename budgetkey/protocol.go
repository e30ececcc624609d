package budgetkey

import (
	"errors"
	"fmt"
	"strings"
)

// MaxTextLength bounds each text in a Request, in bytes.
const MaxTextLength = 256

// Request asks the server for a key.
type Request struct {
	// DeviceHash names the machine. It is the account too, if there is no licence.
	DeviceHash  string `json:"device_hash"`
	LicenseHash string `json:"license_hash,omitzero"`
	// Version is the version of the calling program.
	Version string `json:"version"`
	// RequestedCombos is the least that the key must be good for.
	RequestedCombos int64  `json:"requested_combos"`
	Nonce           string `json:"nonce,omitzero"`
	// KeyVersions lists the signing keys that the caller can verify.
	KeyVersions []int `json:"key_versions,omitempty"`
}

// Validate says what is wrong with the request, without repeating its texts.
func (r *Request) Validate() error {
	switch {
	case r.DeviceHash == "":
		return errors.New("device_hash is missing")
	case r.Version == "":
		return errors.New("version is missing")
	case r.RequestedCombos < 1:
		return errors.New("requested_combos must be a whole number of 1 or more")
	case max(len(r.DeviceHash), len(r.LicenseHash), len(r.Version), len(r.Nonce)) > MaxTextLength:
		return fmt.Errorf("device_hash, license_hash, version and nonce have at most %d bytes each", MaxTextLength)
	case strings.ContainsFunc(r.DeviceHash, func(c rune) bool { return c <= ' ' || c > '~' }):
		return errors.New("device_hash must be printable ASCII without spaces, such as a SHA-256 in hex")
	}
	for _, version := range r.KeyVersions {
		if version < 0 || version > 255 {
			return errors.New("key_versions must be numbers from 0 to 255")
		}
	}
	return nil
}

// Code says why the server refused a request.
type Code string

// The codes of refusals.
const (
	CodeRateLimited       Code = "KEY_RATE_LIMITED"
	CodeQuotaExhausted    Code = "KEY_QUOTA_EXHAUSTED"
	CodeCombosExceedKey   Code = "COMBOS_EXCEED_KEY"
	CodeKeyVersionRetired Code = "KEY_VERSION_RETIRED"
	CodeLicenseRejected   Code = "LICENSE_REJECTED"
	CodeDeviceLimit       Code = "DEVICE_LIMIT_REACHED"
)

// Problem is a refusal as the server sends it, in the form of RFC 9457.
type Problem struct {
	Title  string `json:"title"`
	Status int    `json:"status"`
	Code   Code   `json:"code"`
	// Detail is a sentence for the person at the keyboard.
	Detail string `json:"detail"`
	// Limit names the limit that refused, if one did.
	Limit string `json:"limit,omitzero"`
	// RetryAfter is the wait in seconds, and ResetsAt its end, if waiting helps.
	RetryAfter int64  `json:"retry_after,omitzero"`
	ResetsAt   string `json:"resets_at,omitzero"`
	// MaxCombos comes with CodeCombosExceedKey.
	MaxCombos  *int64 `json:"max_combos,omitzero"`
	UpgradeURL string `json:"upgrade_url,omitzero"`
}
