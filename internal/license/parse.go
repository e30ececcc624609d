// Package license reads the operator's licence file, and follows its changes.
package license

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/caddy-budget/caddy-budget/budgetkey"
)

// License is one entry of the file.
type License struct {
	Account string
	// Tier is spelled as the config has it.
	Tier    string
	Revoked bool
	// ExpiresAt is zero for a licence that does not expire.
	ExpiresAt time.Time
}

// Set holds licences by their normalised hash.
type Set map[string]License

// Find returns the licence that a caller names.
func (s Set) Find(hash string) (License, bool) {
	l, ok := s[normalHash(hash)]
	return l, ok
}

// normalHash ignores letter case in hex only: in base64, case is information.
func normalHash(hash string) string {
	hash = strings.TrimSpace(hash)
	lower := strings.ToLower(hash)
	digits := strings.TrimPrefix(lower[strings.LastIndexByte(lower, ':')+1:], "0x")
	if strings.Trim(digits, "0123456789abcdef-") == "" {
		return lower
	}
	return hash
}

type entry struct {
	Hash      scalar                    `json:"license_hash"`
	UKHash    scalar                    `json:"licence_hash"`
	Account   scalar                    `json:"account"`
	Tier      scalar                    `json:"tier"`
	Revoked   scalar                    `json:"revoked"`
	ExpiresAt scalar                    `json:"expires_at"`
	Others    map[string]jsontext.Value `json:",embed"`
}

// scalar is the text of a string, number or boolean, and empty for null.
type scalar string

func (s *scalar) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	token, err := d.ReadToken()
	switch {
	case err != nil:
		return err
	case token.Kind() == '{' || token.Kind() == '[':
		return errors.New("it must be a single value")
	case token.Kind() != 'n':
		*s = scalar(strings.TrimSpace(token.String()))
	}
	return nil
}

// Parse reads a licence file whose entries may name the given tiers. Its errors
// give the line, and never a licence hash.
func Parse(data []byte, tiers []string) (Set, error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, err
	}
	if len(bytes.TrimSpace(data)) == 0 {
		return nil, errors.New("the file is empty; write [] for no licences")
	}
	set, offset, err := parseList(data, tiers)
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		offset, err = syntax.ByteOffset, fmt.Errorf("this is not valid JSON: %s", cause(syntax, data))
	} else if meaning, ok := errors.AsType[*json.SemanticError](err); ok {
		offset, err = meaning.ByteOffset, fmt.Errorf("%s must be a single value", meaning.JSONPointer.LastToken())
	}
	if err != nil {
		return nil, fmt.Errorf("line %d: %w", 1+bytes.Count(data[:min(offset, int64(len(data)))], []byte("\n")), err)
	}
	return set, nil
}

// cause names the mistakes that people make most when they edit JSON.
func cause(syntax *jsontext.SyntacticError, data []byte) string {
	rest := data[min(syntax.ByteOffset, int64(len(data))):]
	switch {
	case errors.Is(syntax, io.ErrUnexpectedEOF):
		return "the file ends too early"
	case trailingComma.Match(rest):
		return "remove the comma before the closing bracket"
	case comment.Match(rest):
		return `it cannot have comments; use a member such as "note"`
	}
	return syntax.Err.Error()
}

var (
	trailingComma = regexp.MustCompile(`^,\s*[]}]`)
	comment       = regexp.MustCompile(`^(//|/\*|#)`)
)

// parseList returns the offset of the entry that an error is about.
func parseList(data []byte, tiers []string) (set Set, offset int64, err error) {
	const form = `the file must be one list, like [{"license_hash": "...", "account": "...", "tier": "..."}]`
	d := jsontext.NewDecoder(bytes.NewBuffer(data), json.MatchCaseInsensitiveNames(true))
	if token, err := d.ReadToken(); err != nil || token.Kind() != '[' {
		return nil, 0, cmp.Or(err, errors.New(form))
	}
	set = Set{}
	for d.PeekKind() != ']' {
		offset = int64(len(data) - len(bytes.TrimLeft(data[d.InputOffset():], ", \t\r\n")))
		if kind := d.PeekKind(); kind != '{' && kind != jsontext.KindInvalid {
			return nil, offset, errors.New(form)
		}
		var e entry
		if err := json.UnmarshalDecode(d, &e); err != nil {
			return nil, offset, err
		}
		e.Hash = cmp.Or(e.Hash, e.UKHash)
		l, err := e.license(tiers)
		if err != nil {
			return nil, offset, err
		}
		hash := normalHash(string(e.Hash))
		if earlier, ok := set[hash]; ok && earlier != l {
			return nil, offset, errors.New("an earlier entry has the same license_hash but says something else; keep one")
		}
		set[hash] = l
	}
	if _, err := d.ReadToken(); err != nil {
		return nil, offset, err
	}
	if _, err := d.ReadToken(); !errors.Is(err, io.EOF) {
		return nil, d.InputOffset(), errors.New("there is more after the list; " + form)
	}
	return set, 0, nil
}

// lookalikes are the beginnings of names that were surely meant to end a licence.
// Other unknown members, such as a note or an address, are the operator's own.
var lookalikes = []string{"revo", "isrevo", "is_revo", "expi", "valid", "disabled"}

func (e *entry) license(tiers []string) (License, error) {
	for name := range e.Others {
		folded := strings.ToLower(strings.TrimSpace(name))
		if slices.ContainsFunc(lookalikes, func(prefix string) bool { return strings.HasPrefix(folded, prefix) }) {
			return License{}, fmt.Errorf("the member %.40q would have no effect; a licence is ended by revoked or expires_at", name)
		}
	}
	switch {
	case e.Hash == "":
		return License{}, errors.New("license_hash is missing")
	case len(e.Hash) > budgetkey.MaxTextLength:
		return License{}, fmt.Errorf("license_hash is longer than the %d bytes that a client can send", budgetkey.MaxTextLength)
	case e.Account == "":
		return License{}, errors.New("account is missing")
	case strings.ContainsFunc(string(e.Account), func(c rune) bool { return c < ' ' }):
		return License{}, errors.New("account has a control character")
	}
	tier := slices.IndexFunc(tiers, func(name string) bool { return strings.EqualFold(name, string(e.Tier)) })
	if tier < 0 {
		return License{}, fmt.Errorf("tier %.40q is unknown; the tiers are %s", e.Tier, strings.Join(tiers, ", "))
	}
	// An operator must be able to type the account, also if it was pasted with no-break spaces.
	l := License{Account: strings.Join(strings.Fields(string(e.Account)), " "), Tier: tiers[tier]}
	switch strings.ToLower(string(e.Revoked)) {
	case "true", "yes", "1":
		l.Revoked = true
	case "false", "no", "0", "":
	default:
		return License{}, fmt.Errorf("revoked is %.40q; write true or false", e.Revoked)
	}
	var err error
	l.ExpiresAt, err = parseExpiry(string(e.ExpiresAt))
	return l, err
}

// Only forms that cannot be misread are listed: 01/02/2027 is not among them.
var (
	dateLayouts  = []string{"2006-1-2", "2006/1/2", "2006.1.2", "2.1.2006", "20060102", "2 Jan 2006", "2-Jan-2006", "2 January 2006", "Jan 2, 2006", "January 2, 2006"}
	clockLayouts = []string{"T15:04:05", " 15:04:05", "T15:04", " 15:04"}
	zoneLayouts  = []string{"Z07:00", "", "Z0700", "Z07", " Z07:00", " Z0700", " UTC", " GMT"}
)

// parseExpiry reads a time without a zone as UTC, and a date as the end of that day.
func parseExpiry(text string) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	if n, err := strconv.ParseUint(text, 10, 63); err == nil && len(text) == len("1800000000") {
		return time.Unix(int64(n), 0).UTC(), nil
	} else if err == nil && len(text) == len("1800000000000") {
		return time.UnixMilli(int64(n)).UTC(), nil
	}
	upper := strings.ToUpper(text)
	for _, date := range dateLayouts {
		if day, err := time.Parse(date, upper); err == nil {
			return day.AddDate(0, 0, 1), nil
		}
		for _, clock := range clockLayouts {
			for _, zone := range zoneLayouts {
				if t, err := time.Parse(date+clock+zone, upper); err == nil {
					return t.UTC(), nil
				}
			}
		}
	}
	return time.Time{}, fmt.Errorf("expires_at %.40q is not a date in a known form, and the order of day and month is never guessed; write it like 2027-12-31 or 2027-12-31T23:00:00Z", text)
}
