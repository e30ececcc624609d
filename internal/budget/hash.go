package budget

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base32"
	"encoding/binary"
	"hash"
	"strings"
	"sync"
)

// A hash is shown as "h:" and 70 bits: 16 bytes in all, which a million keys
// are very unlikely to collide in, and a caller without the secret cannot aim at.
const (
	hashPrefix   = "h:"
	hashLength   = 16
	hashAlphabet = "abcdefghijklmnopqrstuvwxyz234567"
	// SecretSize is the length of a hasher's secret.
	SecretSize = 32
)

var hashEncoding = base32.NewEncoding(hashAlphabet)

// Hasher hides values that may be personal or secret. It is safe for concurrent use.
type Hasher struct {
	states sync.Pool
}

type hashState struct {
	mac    hash.Hash
	buffer []byte
}

// NewHasher returns a hasher keyed with a ledger's secret.
func NewHasher(secret []byte) *Hasher {
	h := new(Hasher)
	h.states.New = func() any { return &hashState{mac: hmac.New(sha256.New, secret)} }
	return h
}

func (h *Hasher) sum(value string) (sum [sha256.Size]byte) {
	state := h.states.Get().(*hashState)
	defer h.states.Put(state)
	state.mac.Reset()
	state.buffer = append(state.buffer[:0], value...)
	state.mac.Write(state.buffer)
	state.buffer = state.mac.Sum(state.buffer[:0])
	return [sha256.Size]byte(state.buffer)
}

// Hash returns the form in which value is stored and shown.
func (h *Hasher) Hash(value string) string {
	sum := h.sum(value)
	var text [len(hashPrefix) + 16]byte
	hashEncoding.Encode(text[copy(text[:], hashPrefix):], sum[:10])
	return string(text[:hashLength])
}

// Member returns value as a Charge.Member. It is never 0, and fits in 53 bits.
func (h *Hasher) Member(value string) uint64 {
	sum := h.sum(value)
	return binary.BigEndian.Uint64(sum[:])>>11 | 1
}

func isHash(text string) bool {
	digits, ok := strings.CutPrefix(text, hashPrefix)
	return ok && len(text) == hashLength && strings.Trim(digits, hashAlphabet) == ""
}
