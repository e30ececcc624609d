package swarm

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/caddy-budget/caddy-budget/internal/api"
)

// options is the settings of the two APIs of swarm_connect.
type options struct {
	// Paid says that the pool takes payments itself.
	Paid *paid `json:"paid,omitempty"`
}

type paid struct {
	// Scheme is "x402".
	Scheme string `json:"scheme"`
	// Networks holds those on which a payment counts. The default is Base.
	Networks []string `json:"networks,omitempty"`
}

func newOptions() api.Options { return new(options) }

// Keywords implements api.Options.
func (o *options) Keywords() map[string]api.Keyword {
	return map[string]api.Keyword{"paid": {Usage: "x402 [<network>...]", Parse: func(args []string) error {
		o.Paid = &paid{Scheme: args[0], Networks: strings.Fields(strings.ReplaceAll(strings.Join(args[1:], " "), ",", " "))}
		_, err := networksOf(o)
		return err
	}}}
}

// networks holds the networks on which a payment counts. It is nil if the pool takes none.
type networks []string

var networkName = regexp.MustCompile(`^[a-z0-9][a-z0-9:_-]*$`)

func networksOf(settings api.Options) (networks, error) {
	o, _ := settings.(*options)
	switch {
	case o == nil || o.Paid == nil:
		return nil, nil
	case !strings.EqualFold(o.Paid.Scheme, "x402"):
		return nil, fmt.Errorf("the payment scheme %q is unknown; write: paid x402", o.Paid.Scheme)
	case len(o.Paid.Networks) == 0:
		return networks{"base", "eip155:8453"}, nil // Base, as versions 1 and 2 of x402 name it
	}
	var listed networks
	for _, name := range o.Paid.Networks {
		if listed = append(listed, strings.ToLower(name)); !networkName.MatchString(strings.ToLower(name)) {
			return nil, fmt.Errorf("%q is not a network; write it like base or eip155:8453", name)
		}
	}
	return listed, nil
}

func (n networks) has(name string) bool { return slices.Contains(n, strings.ToLower(name)) }

// The headers of versions 1 and 2 of x402.
var (
	paymentHeaders = [...]string{"X-Payment", "Payment-Signature"}
	receiptHeaders = [...]string{"X-Payment-Response", "Payment-Response"}
)

// claim says what a request's headers claim. A request that the pool will serve for
// free claims nothing. Otherwise any caller could make the gateway distrust all payers.
func (n networks) claim(header http.Header) api.Claim {
	if n == nil || httpguts.HeaderValuesContainsToken(header["X-Payment-Mode"], "free") {
		return api.NoClaim
	}
	for _, name := range paymentHeaders {
		values := header[name]
		if len(values) == 0 || values[0] == "" {
			continue
		}
		payment := decodePayment(values[0])
		network := cmp.Or(payment.Accepted.Network, payment.Network)
		if network != "" && !n.has(network) || httpguts.HeaderValuesContainsToken(header["Connection"], name) {
			return api.NoClaim
		}
		return api.Pays
	}
	return api.AsksPrice
}

// proves reports whether a response has a successful receipt on one of the networks.
func (n networks) proves(header http.Header) bool {
	return slices.ContainsFunc(receiptHeaders[:], func(name string) bool {
		receipt := decodePayment(header.Get(name))
		return receipt.Success && n.has(receipt.Network)
	})
}

// payment holds the members that matter in a payment or a receipt.
type payment struct {
	Success bool
	Network string
	// Accepted is where a payment of version 2 names its network.
	Accepted struct{ Network string }
}

var standardAlphabet = strings.NewReplacer("-", "+", "_", "/", "=", "")

// decodePayment reads JSON, plain or in base64. Anything else has no members.
func decodePayment(text string) (p payment) {
	plain, err := base64.RawStdEncoding.DecodeString(standardAlphabet.Replace(text))
	if err != nil {
		plain = []byte(text)
	}
	if json.Unmarshal(plain, &p) != nil {
		return payment{}
	}
	return p
}

// carriesPayment reports whether a response tells of a payment that was taken.
func carriesPayment(header http.Header) bool {
	return header["X-Payment-Transaction"] != nil || header[receiptHeaders[0]] != nil || header[receiptHeaders[1]] != nil
}
