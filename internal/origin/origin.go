// Package origin normalises web origins and matches them against a list.
package origin

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/net/idna"
)

// MaxLength bounds an origin: a scheme, a DNS name and a port fit well within it.
const MaxLength = 512

// anyPort is the port of an entry that covers all ports.
const anyPort = "*"

// Origin is a normalised origin, or an entry of a List. The zero value is a
// caller without a usable origin.
type Origin struct {
	text               string
	scheme, host, port string
	subdomains         bool
}

// String returns the normal form, which is empty for the zero value.
func (o Origin) String() string { return o.text }

// Name names the callers of an origin or a bucket for people. An international
// host comes with its ASCII form, which tells it from hosts that look the same.
func Name(text string) string {
	if text == "" {
		return "(no origin)"
	}
	o, err := ParseEntry(text)
	if err != nil {
		return text
	}
	host, err := idna.Display.ToUnicode(o.host)
	if err != nil || host == o.host {
		return text
	}
	return strings.Replace(o.text, o.host, host, 1) + " (" + o.host + ")"
}

// ParseName is ParseEntry, and also takes what Name returns for an entry.
func ParseName(text string) (Origin, error) {
	entry, _, _ := strings.Cut(text, " (")
	if o, err := ParseEntry(entry); err == nil && Name(o.text) == text {
		return o, nil
	}
	return ParseEntry(text)
}

// hasPort reports whether an entry was written with a port, even the default one.
func hasPort(entry string) bool {
	_, rest, _ := strings.Cut(entry, "://")
	return strings.LastIndexByte(rest, ':') > strings.LastIndexByte(rest, ']')
}

// Parse normalises an origin as a caller sends it.
func Parse(text string) (Origin, error) {
	o, err := ParseEntry(text)
	if o.subdomains || o.port == anyPort {
		return Origin{}, errors.New("a wildcard is not an origin")
	}
	return o, err
}

// ParseEntry normalises an origin as an operator lists it: it may start its
// host with "*." or have "*" for its port.
func ParseEntry(text string) (Origin, error) {
	if len(text) > MaxLength {
		return Origin{}, fmt.Errorf("an origin has at most %d bytes", MaxLength)
	}
	text = strings.TrimSpace(text)
	scheme, rest, found := strings.Cut(text, "://")
	o := Origin{scheme: strings.ToLower(scheme)}
	if !found || !validScheme(o.scheme) {
		return Origin{}, fmt.Errorf("origin %q has no scheme; write it like https://app.example", text)
	}
	rest = strings.TrimSuffix(rest, "/")
	if strings.ContainsAny(rest, "/?#@") {
		return Origin{}, fmt.Errorf("origin %q must be only a scheme, a host and a port, with no path, query or user", text)
	}
	if hasPort(text) {
		colon := strings.LastIndexByte(rest, ':')
		port, err := normalPort(o.scheme, rest[colon+1:])
		if err != nil {
			return Origin{}, fmt.Errorf("origin %q: %w", text, err)
		}
		rest, o.port = rest[:colon], port
	}
	rest, o.subdomains = strings.CutPrefix(rest, "*.")
	host, err := normalHost(rest)
	if err != nil {
		return Origin{}, fmt.Errorf("origin %q: %w", text, err)
	}
	o.host = host
	var room [128]byte
	if normal := o.append(room[:0]); string(normal) == text {
		o.text = text // as browsers send it
	} else {
		o.text = string(normal)
	}
	return o, nil
}

func (o Origin) append(text []byte) []byte {
	text = append(append(text, o.scheme...), "://"...)
	if o.subdomains {
		text = append(text, "*."...)
	}
	if text = append(text, o.host...); o.port != "" {
		text = append(append(text, ':'), o.port...)
	}
	return text
}

func validScheme(scheme string) bool {
	for i, c := range scheme {
		if (c < 'a' || c > 'z') && (i == 0 || !strings.ContainsRune("0123456789+-.", c)) {
			return false
		}
	}
	return scheme != ""
}

var defaultPorts = map[string]uint64{"http": 80, "https": 443, "ws": 80, "wss": 443}

func normalPort(scheme, port string) (string, error) {
	if port == anyPort {
		return port, nil
	}
	n, err := strconv.ParseUint(port, 10, 16)
	if err != nil || n == 0 {
		return "", errors.New("the port must be a number from 1 to 65535, or *")
	}
	if n == defaultPorts[scheme] {
		return "", nil
	}
	return strconv.FormatUint(n, 10), nil
}

// browserNames maps names as browsers do, which allow "_" and "--" in a label.
var browserNames = idna.New(idna.MapForLookup(), idna.StrictDomainName(false), idna.CheckHyphens(false))

func normalHost(host string) (string, error) {
	if inner, ok := strings.CutPrefix(host, "["); ok {
		inner, closed := strings.CutSuffix(inner, "]")
		addr, err := netip.ParseAddr(inner)
		if err != nil || !closed || !addr.Is6() || addr.Zone() != "" {
			return "", errors.New("the host is not an IPv6 address")
		}
		return "[" + addr.String() + "]", nil
	}
	if !plainName(host) {
		var err error
		if host, err = browserNames.ToASCII(host); err != nil {
			return "", fmt.Errorf("the host is not a valid name: %w", err)
		}
	}
	host = strings.TrimSuffix(host, ".")
	if !plainName(host) || strings.Contains("."+host+".", "..") {
		return "", errors.New("the host is not a valid name; a wildcard is written like https://*.app.example")
	}
	return host, nil
}

func plainName(host string) bool {
	for _, c := range []byte(host) {
		if (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '.' && c != '-' && c != '_' {
			return false
		}
	}
	return true
}
