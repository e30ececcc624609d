package swarm

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func testPool() *poolAPI {
	p, _ := newPool(api.Setup{})
	return p.(*poolAPI)
}

func TestALargerBatchIsValuedByTheDepthsOfTheSizes(t *testing.T) {
	for _, c := range []struct{ asked, served, want string }{
		{`{}`, "17", " 0"}, {`{}`, "18", "medium 8"}, {`{}`, "22", "large 32"}, {`{"depth":18}`, "20", " 0"},
		{`{"depth":18}`, `"22"`, "large 4"}, {`{"size":"large"}`, "24", "oversize 4"}, {`{"size":"large"}`, "17", " 0"},
	} {
		o, _ := testPool().Read(request("POST /pool/acquire", c.asked))
		result := o.Conclude(api.Response{Status: 200, Body: []byte(`{"depth":` + c.served + `}`)}, api.Result{Outcome: budget.Kept})
		if got := fmt.Sprint(result.Size, " ", result.Worth); result.Unread != nil || got != c.want {
			t.Errorf("%s served at %s is %q, %v; want %q", c.asked, c.served, got, result.Unread, c.want)
		}
	}
}

func BenchmarkAcquire(b *testing.B) {
	p, r := testPool(), request("POST /api/v1/pool/acquire", `{"size":"small"}`)
	response := api.Response{Status: 200, Body: []byte(`{"success":true,"batch_id":"` + someBatch + `","depth":17}`)}
	for _, outcome := range []string{"refused", "admitted"} {
		b.Run(outcome, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				p.Route(r.Method, r.Path)
				if o, _ := p.Read(r); outcome == "admitted" {
					o.Conclude(response, api.Result{Outcome: budget.Kept})
				}
			}
		})
	}
}

func TestMergingKeepsTheRestOfTheStatusAsItWas(t *testing.T) {
	add := statusAdditions{budget: []byte(`{"b":1}`), errors: []string{`a "b"`}, blankIDs: true}
	got, err := add.merge([]byte(`{"z":1.50,"errors":["stamp ` + someBatch[:16] + `...: /topup/` + strings.ToUpper(someBatch) + `/9"],` +
		`"available_stamps":{"17":["ab","cd"],"20":[]},"a":12345678901234567890}`))
	const want = `{"z":1.50,"available_stamps":{"17":["",""],"20":[]},"a":12345678901234567890,` +
		`"errors":["stamp (batch id): /topup/(batch id)/9","a \"b\""],"budget":{"b":1}}` + "\n"
	if err != nil || string(got) != want {
		t.Fatalf("got %s, %v", got, err)
	}
}

func TestNoMemberOfTheStatusKeepsAnID(t *testing.T) {
	got, err := statusAdditions{blankIDs: true}.merge([]byte(`{"last_error":"for ` + someBatch + `","stock":[{"id":"` + someBatch + `"}]}`))
	if want := `{"last_error":"for (batch id)","stock":[{"id":"(batch id)"}]}` + "\n"; string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestAListKeepsOnlyTheStampsThatNobodyElseCanUse(t *testing.T) {
	owned, pending := `{"batchID":"`+someBatch+`","accessMode":"owned"}`, `{"batchID":null,"status":"pending"}`
	got, err := paidStampsOnly([]byte(`{"stamps":[{"batchID":"a","accessMode":"shared"},` + owned + `,{"id":"` + someBatch + `"},` + pending + `]}`))
	if want := `{"stamps":[` + owned + `,` + pending + `],"total_count":2}`; string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestAReplayIsKnownByItsHeaderUnlessThatSaysNo(t *testing.T) {
	for value, want := range map[string]bool{"true": true, "True": true, "1": true, "false": false, "0": false, "": false} {
		if spentNothing(api.Response{Status: 201, Header: http.Header{"Idempotent-Replayed": {value}}}, answer{}) != want {
			t.Errorf("%q means a replay: %t", value, !want)
		}
	}
}

func encoded(json string) string { return base64.StdEncoding.EncodeToString([]byte(json)) }

func TestOnlyAPaymentThatThePoolMayTakeIsAClaim(t *testing.T) {
	for want, requests := range map[api.Claim][][]string{
		api.Pays: {
			{"Payment-Signature: " + encoded(`{"network":"base","accepted":{"network":"base"}}`)},
			{"X-Payment: junk"}, {"X-Payment: " + encoded(`{"network":"base"}`)}, {"Payment-Signature: " + encoded(`{"accepted":{"network":"eip155:8453"}}`)},
		},
		api.AsksPrice: {{}, {"X-Payment: "}},
		api.NoClaim: {
			{"X-Payment-Mode: Free"}, {"X-Payment: junk", "X-Payment-Mode: free"}, {"X-Payment: junk", "Connection: x-payment"},
			{"X-Payment: " + encoded(`{"network":"base-sepolia"}`)}, {"Payment-Signature: " + encoded(`{"accepted":{"network":"eip155:84532"}}`)},
		},
	} {
		for _, headers := range requests {
			if got := (networks{"base", "eip155:8453"}).claim(request("", "", headers...).Header); got != want {
				t.Errorf("%q claims %d, want %d", headers, got, want)
			}
		}
	}
}

func TestOnlyASuccessfulReceiptOnAListedNetworkProvesPayment(t *testing.T) {
	listed, _ := networksOf(&options{Paid: &paid{Scheme: "x402"}})
	for receipt, want := range map[string]bool{
		encoded(`{"success":true,"network":"base"}`):                                                          true,
		base64.RawURLEncoding.EncodeToString([]byte(`{"success":true,"network":"eip155:8453","x":"???>>>"}`)): true,
		encoded(`{"success":true,"network":"base-sepolia"}`):                                                  false,
		encoded(`{"success":false,"network":"base"}`):                                                         false,
		encoded(`{"success":true}`):                                                                           false,
		"settled":                                                                                             false,
	} {
		for _, name := range receiptHeaders {
			if listed.proves(http.Header{name: {receipt}}) != want {
				t.Errorf("%s: %s proves payment: %t", name, receipt, !want)
			}
		}
	}
}
