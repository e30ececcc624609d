package budgetkey

import (
	"crypto/ed25519"
	"encoding/base64"
	"errors"
	"fmt"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// Unlimited is the Combos of a key that covers any amount of work.
const Unlimited = -1

// ErrInvalidKey is wrapped by every error that means an answer cannot be trusted.
var ErrInvalidKey = errors.New("the budget key is not valid")

var encoding = base64.RawURLEncoding.Strict()

// Key is the server's permission for one device to do some work soon.
//
// The fields are in the order of their JSON names, which makes their JSON
// canonical without a second pass.
type Key struct {
	// Combos is how much work the key is good for, or Unlimited.
	Combos     int64     `json:"combos"`
	DeviceHash string    `json:"device_hash"`
	ExpiresAt  Timestamp `json:"expires_at"`
	// KeyVersion names the signing key.
	KeyVersion uint8 `json:"key_version"`
	// Nonce is the request's, which ties the key to that one request.
	Nonce string `json:"nonce"`
	Tier  string `json:"tier"`
	// TTL is the key's life in seconds, for a clock that cannot be set.
	TTL int64 `json:"ttl"`
}

// Timestamp is a time that is written in UTC with milliseconds.
type Timestamp time.Time

// MarshalText writes the time like 2027-01-03T12:00:30.000Z.
func (t Timestamp) MarshalText() ([]byte, error) {
	const layout = "2006-01-02T15:04:05.000Z"
	return time.Time(t).UTC().AppendFormat(make([]byte, 0, len(layout)), layout), nil
}

// UnmarshalText reads RFC 3339.
func (t *Timestamp) UnmarshalText(text []byte) error { return (*time.Time)(t).UnmarshalText(text) }

// Sign returns the key as the server sends it: its members in RFC 8785
// canonical form, followed by their signature as the member "sig".
func (k *Key) Sign(private ed25519.PrivateKey) ([]byte, error) {
	members, err := json.Marshal(k)
	if err != nil {
		return nil, err
	}
	sig := ed25519.Sign(private, members)
	signed := append(members[:len(members)-1], `,"sig":"`...)
	return append(encoding.AppendEncode(signed, sig), `"}`...), nil
}

// Verify returns the key in signed, if the public key that it names has signed
// it. The signature covers members that this version does not know, too. Device,
// nonce and expiry are for the caller to check.
func Verify(signed []byte, keys []PublicKey) (Key, error) {
	var key Key
	var members map[string]jsontext.Value
	if json.Unmarshal(signed, &members) != nil || json.Unmarshal(signed, &key) != nil {
		return Key{}, invalid("the answer is not a key")
	}
	var text string
	if json.Unmarshal(members["sig"], &text) != nil {
		return Key{}, invalid("it has no signature")
	}
	delete(members, "sig")
	var canonical jsontext.Value
	canonical, err := json.Marshal(members)
	if err != nil || canonical.Canonicalize() != nil {
		return Key{}, invalid("it has no canonical form")
	}
	for _, candidate := range keys {
		if candidate.Version != key.KeyVersion {
			continue
		}
		public, err := candidate.decode()
		if err != nil {
			return Key{}, err
		}
		if sig, err := encoding.DecodeString(text); err != nil || !ed25519.Verify(public, canonical, sig) {
			return Key{}, invalid("its signature is wrong")
		}
		return key, nil
	}
	return Key{}, invalid(fmt.Sprintf("it is signed with key version %d, which this program does not know", key.KeyVersion))
}

func invalid(cause string) error { return fmt.Errorf("%w: %s", ErrInvalidKey, cause) }

// PublicKey is the public half of a signing key, as the server lists it.
type PublicKey struct {
	Version uint8 `json:"key_version"`
	// Key is the 32 bytes of an Ed25519 public key, in unpadded base64url.
	Key string `json:"public_key"`
}

// PublicKeyOf returns the public half of private.
func PublicKeyOf(version uint8, private ed25519.PrivateKey) PublicKey {
	return PublicKey{Version: version, Key: encoding.EncodeToString(private.Public().(ed25519.PublicKey))}
}

func (p PublicKey) decode() (ed25519.PublicKey, error) {
	public, err := encoding.DecodeString(p.Key)
	if err != nil || len(public) != ed25519.PublicKeySize {
		return nil, fmt.Errorf("public key version %d is not 32 bytes in unpadded base64url", p.Version)
	}
	return public, nil
}

// KeyList is the server's answer to GET.
type KeyList struct {
	Keys []PublicKey `json:"keys"`
}

// ParsePublicKeys reads the server's answer to GET, for a program that embeds it.
func ParsePublicKeys(list []byte) ([]PublicKey, error) {
	var parsed KeyList
	if err := json.Unmarshal(list, &parsed); err != nil {
		return nil, fmt.Errorf("reading the list of public keys: %w", err)
	}
	return parsed.Keys, nil
}
