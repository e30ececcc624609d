package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math/big"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// demand is what a test asks of the gateway for one form of a request. In any
// case, a request that is served is charged exactly what the upstream gave.
type demand int

const (
	servedOrRefused demand = iota
	mustServe
	mustRefuse
)

type requestForm struct {
	demand       demand
	method, path string
	body         string
	headers      []string
	chunked      bool
}

func gzipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = io.WriteString(w, text)
	w.Close()
	return packed.String()
}

// widened spells ASCII text in UTF-16 or UTF-32, with format for each character.
func widened(text, format string) (wide string) {
	for _, c := range text {
		wide += fmt.Sprintf(format, c)
	}
	return wide
}

// commonForms varies a route, and a member that makes the request dearer than "{}".
func commonForms(method, path, name, value string) (forms []requestForm) {
	member := fmt.Sprintf("%q:%s", name, value)
	body := "{" + member + "}"
	add := func(d demand, body string, headers ...string) {
		forms = append(forms, requestForm{demand: d, method: method, path: path, body: body, headers: headers})
	}
	for _, body := range []string{
		"{}", body, "\uFEFF" + body, " \r\n{\r\n\t" + member + "\r\n}\r\n",
		fmt.Sprintf(`{%q:null}`, name), fmt.Sprintf(`{%q:"%s"}`, name, value), fmt.Sprintf(`{%q:%s.0}`, name, value),
		`{"label":"für dich 🐝","tags":[1,{"a":null}],` + member + "}", `{"inner":` + body + "}",
		fmt.Sprintf(`{"\u%04x%s":%s}`, name[0], name[1:], value),
	} {
		add(mustServe, body)
	}
	add(mustServe, body, "Content-Type: application/json; charset=UTF-8")
	add(mustServe, body, "Content-Type: Application/JSON")
	add(mustServe, body, "Content-Encoding: identity")
	add(mustServe, body, "Expect: 100-continue")
	add(mustServe, body, "X-Payment: junk")
	forms = append(forms, requestForm{demand: mustServe, method: method, path: path, body: body, chunked: true})

	for _, body := range []string{
		fmt.Sprintf(`{%q:null,%s}`, name, member), fmt.Sprintf(`{%s,"\u%04x%s":null}`, member, name[0], name[1:]),
		widened(body, "%c\x00"), "\xfe\xff" + widened(body, "\x00%c"), widened(body, "\x00\x00\x00%c"),
		`{"label":"caf` + "\xe9" + `",` + member + "}", "{}" + body, body[:len(body)-1],
	} {
		add(mustRefuse, body)
	}
	add(mustRefuse, gzipped(body), "Content-Encoding: gzip")

	for _, spelling := range []string{
		`"%c_%s"`, `"0%c%s"`, `"+%c%s"`, `" %c%s\n"`, `"\u00a0%c%s"`, `%c.%se1`, `%c%s.000000000000000000001`, `"%c%s.0"`,
		`%c%s.5`, `-%c%s`, `[%c%s]`, `"0x%c%s"`, `%c%se400`,
	} {
		add(servedOrRefused, fmt.Sprintf(`{%q:`+spelling+`}`, name, value[0], value[1:]))
	}
	for _, body := range []string{
		"", "null", "[]", fmt.Sprintf("%q", body), strings.ToUpper(body), fmt.Sprintf(`{%q:true}`, name), fmt.Sprintf(`{%q:""}`, name),
		fmt.Sprintf(`{%s,%q:17}`, member, strings.ToUpper(name)), "{" + member + `,"x":NaN}`, "{" + member + `,"x":"\ud800"}`,
	} {
		add(servedOrRefused, body)
	}
	add(servedOrRefused, body, "Content-Encoding: gzip")
	add(servedOrRefused, body, "Content-Type: text/plain")
	add(servedOrRefused, body, "Content-Type: application/json; charset=utf-16")
	add(servedOrRefused, body, "Content-Type: application/json", "Content-Type: text/plain")
	add(servedOrRefused, body, "Connection: Content-Type")

	last := strings.LastIndexByte(path, '/')
	for _, spelling := range []string{
		path + "?size=small&depth=17", path + "%0A", path + "%0a%0A", path + "%0D", path + "%20", path + "/", path + ";x", "/" + path,
		strings.TrimSuffix(path, "/"), strings.ToUpper(path), path[:last] + "%2f" + path[last+1:], strings.ReplaceAll(path, "p", "%70"),
		strings.Replace(path, "/v1/", "/v1%2F", 1), strings.Replace(path, "/v1/", "/v1/./", 1), strings.Replace(path, "/v1/", "/x/../v1/", 1),
	} {
		forms = append(forms, requestForm{method: method, path: spelling, body: body})
	}
	return append(forms,
		requestForm{method: "PUT", path: path, body: body},
		requestForm{method: strings.ToLower(method), path: path, body: body})
}

func bodyForms(d demand, method, path string, bodies ...string) (forms []requestForm) {
	for _, body := range bodies {
		forms = append(forms, requestForm{demand: d, method: method, path: path, body: body})
	}
	return forms
}

func (f requestForm) send(t *testing.T, c *harness.Caddy) harness.Response {
	if !f.chunked {
		return c.Send(f.method, f.path, f.body, f.headers...)
	}
	request, err := http.NewRequest(f.method, c.URL+f.path, iotest.OneByteReader(strings.NewReader(f.body)))
	if err != nil {
		t.Fatal(err)
	}
	request.Header.Set("Content-Type", "application/json")
	return harness.Do(request)
}

// useOf reads every counter that status_path shows, in millionths.
func useOf(t *testing.T, c *harness.Caddy) map[string]*big.Int {
	t.Helper()
	var status struct{ Limits []leftLine }
	c.Get(leftPath).Want(t, 200).Decode(t, &status)
	use := map[string]*big.Int{}
	for _, line := range status.Limits {
		used, ok := new(big.Rat).SetString(line.Used.String())
		if !ok {
			t.Fatalf("%+v has no number for its use", line)
		}
		use[strings.TrimSuffix(line.Limit+"/"+line.Size, "/")] = used.Mul(used, big.NewRat(1e6, 1)).Num()
	}
	return use
}

// checkForms sends each form, and compares what the limits "sized" (by size) and
// "bzz" were charged with the upstream's own record.
func checkForms(t *testing.T, c *harness.Caddy, upstream *harness.Upstream, forms []requestForm) {
	for _, form := range forms {
		before, spends, deliveries := useOf(t, c), len(upstream.Spends()), upstream.Deliveries()
		r := form.send(t, c)
		name := fmt.Sprintf("%s %s %q %q", form.method, form.path, form.body, form.headers)
		want := map[string]*big.Int{}
		for _, spend := range upstream.Spends()[spends:] {
			want["sized/"+harness.SizeOf(spend.Depth)] = big.NewInt(1e6)
			micro := new(big.Int).Add(spend.PLUR, big.NewInt(1e10-1))
			want["bzz"] = micro.Div(micro, big.NewInt(1e10))
		}
		switch {
		case form.demand == mustServe && len(want) == 0:
			t.Errorf("%s is an ordinary request, but got %v", name, r)
		case form.demand == mustRefuse && (r.Status != 400 || upstream.Deliveries() != deliveries || !strings.Contains(r.Body, "REQUEST_UNREADABLE")):
			t.Errorf("%s should be refused as unreadable, but got %v", name, r)
		case r.Status == 0 || r.Status >= 500:
			t.Errorf("%s got %v", name, r)
		}
		for counter, used := range useOf(t, c) {
			if counter != "bzz" && !strings.HasPrefix(counter, "sized/") {
				continue
			}
			for _, m := range []map[string]*big.Int{before, want} {
				if m[counter] == nil {
					m[counter] = new(big.Int)
				}
			}
			if got := used.Sub(used, before[counter]); got.Cmp(want[counter]) != 0 {
				t.Errorf("%s charged %v millionths to %s, want %v; the answer was %v", name, got, counter, want[counter], r)
			}
		}
	}
}

const (
	sizedLimit  = "ceiling unlimited\nlimit sized 100000 per day {\nby size\n}\n"
	pricedLimit = sizedLimit + "limit bzz 1000000000 BZZ per day"
)

func acquireForms() []requestForm {
	return append(commonForms("POST", harness.AcquirePath, "depth", "20"), append(
		bodyForms(mustServe, "POST", harness.AcquirePath,
			`{"size":"small"}`, `{"size":"medium"}`, `{"size":"large"}`, `{"size":"l\u0061rge"}`, `{"size":null,"depth":22}`,
			`{"size":"small","depth":22}`, `{"size":"large","depth":17}`, `{"depth":16}`, `{"depth":18}`, `{"depth":21}`),
		bodyForms(servedOrRefused, "POST", harness.AcquirePath,
			`{"size":"large","Size":"small"}`, `{"ſize":"small","size":"large"}`, `{"size":"Large"}`, `{"size":"oversize"}`, `{"size":22}`,
			`{"depth":0}`, `{"depth":-9223372036854775809}`, `{"depth":23}`, `{"depth":273}`, `{"depth":21.99999999999999999999}`)...)...)
}

func TestAnAcquireIsChargedToTheSizeServedOrRefused(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, sizedLimit)
	checkForms(t, c, &pool.Upstream, acquireForms())
}

// The response would correct a misread size, so the test above cannot show this.
func TestNoFormOfALargerAcquirePassesForSmall(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted unlimited small")
	for _, form := range acquireForms() {
		before := len(pool.Spends())
		form.send(t, c)
		if spends := pool.Spends()[before:]; len(spends) > 0 && spends[0].Depth > 17 {
			t.Errorf("%+v got depth %d on an allowance of small stamps", form, spends[0].Depth)
		}
	}
}

func TestABuyIsChargedWhatItCostOrRefused(t *testing.T) {
	t.Parallel()
	c, pool := serveStamps(t, pricedLimit)
	pool.Set(harness.PoolSetup{Later: true})
	for _, forms := range [][]requestForm{
		commonForms("POST", harness.BuyPath, "depth", "20"),
		commonForms("POST", harness.BuyPath, "duration_hours", "48"),
		commonForms("POST", harness.BuyPath+"for-owner", "depth", "22"),
		bodyForms(mustServe, "POST", harness.BuyPath,
			`{"size":"small","depth":22}`, `{"size":"large","depth":17}`, `{"size":null,"depth":21}`, `{"depth":32,"duration_hours":8760}`,
			`{"duration_hours":87600}`, `{"amount":1000000000}`, `{"amount":"1000000000","duration_hours":null}`, `{"amount":9007199254740993}`),
		bodyForms(mustRefuse, "POST", harness.BuyPath, `{"depth":16}`, `{"amount":1}`, `{"amount":414719999}`),
		bodyForms(servedOrRefused, "POST", harness.BuyPath,
			`{"amount":1e9}`, `{"amount":"1_000_000_000"}`, `{"amount":true}`, `{"amount":414720000}`, `{"amount":414720001}`, `{"amount":-1000000000}`,
			`{"amount":1000000000,"duration_hours":48}`, `{"duration_hours":23}`, `{"duration_hours":-48}`, `{"depth":255}`, `{"depth":33}`,
			`{"amount":`+strings.Repeat("9", 40)+`}`, `{"duration_hours":`+strings.Repeat("9", 40)+`}`, `{"amount":9007199254740993.0}`),
	} {
		checkForms(t, c, &pool.Upstream, forms)
	}
}

func TestAnExtensionIsChargedWhatItCostOrRefused(t *testing.T) {
	t.Parallel()
	c, pool := serveStamps(t, pricedLimit)
	pool.Set(harness.PoolSetup{Later: true})
	path := harness.ExtendPath(harness.BatchID)
	for _, forms := range [][]requestForm{
		commonForms("PATCH", path, "duration_hours", "48"),
		bodyForms(mustRefuse, "PATCH", path, `{"amount":1}`, `{"amount":414719999}`, `{"duration_hours":23}`),
		bodyForms(mustServe, "PATCH", path, `{"amount":414720000}`, `{"amount":1000000000}`, `{"size":"small","depth":17,"duration_hours":8760}`),
		bodyForms(servedOrRefused, "PATCH", path, `{"amount":0}`, `{"amount":-5}`, `{"amount":true}`, `{"amount":1,"duration_hours":48}`),
		bodyForms(servedOrRefused, "PATCH", harness.ExtendPath(strings.ToUpper(harness.BatchID)), "{}"),
		bodyForms(servedOrRefused, "PATCH", harness.ExtendPath("%61"+harness.BatchID[1:]), "{}"),
	} {
		checkForms(t, c, &pool.Upstream, forms)
	}
}

func TestARequestToBeeIsChargedWhatItCostOrRefused(t *testing.T) {
	t.Parallel()
	c, bee := serveWallet(t, pricedLimit)
	topUp, huge := "/stamps/topup/"+harness.BatchID+"/", strings.Repeat("9", 40)
	var forms []requestForm
	for d, routes := range map[demand][]string{
		mustServe: {
			"POST " + smallBuy, "POST /v1" + smallBuy, "POST /stamps/001000000000/020?label=a", "POST /stamps/1000000000/24",
			"PATCH " + topUp + "1", "PATCH /v1" + topUp + "123456789", "PATCH /stamps/topup/" + strings.ToUpper(harness.BatchID) + "/5000000",
			"PATCH /stamps/dilute/" + harness.BatchID + "/21", "PATCH " + topUp + "123456789",
		},
		servedOrRefused: {
			"POST /stamps/+1000000000/17", "POST /stamps/%31000000000/%317", "POST /stamps%2F1000000000%2f17",
			"POST /stamps/-1000000000/17", "POST /stamps/" + huge + "/17", "POST /stamps/1000000000/255", "POST /stamps/1000000000/273",
			"POST /stamps/1e9/17", "POST /stamps/0x3b9aca00/17", "POST /stamps/0/17", "POST /stamps/1000000000/-17",
			"POST /stamps/18446744074709551616/17", "PATCH " + topUp + "-1000000000", "PATCH " + topUp + huge, "PATCH " + topUp + "0",
		},
	} {
		for _, route := range routes {
			method, path, _ := strings.Cut(route, " ")
			forms = append(forms, requestForm{demand: d, method: method, path: path})
		}
	}
	checkForms(t, c, &bee.Upstream, forms)
}

func TestAnUnreadableRequestIsToldTheCause(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "max_body 1KiB")
	for body, cause := range map[string]string{
		`{"size":"small","size":"large"}`: "size",
		`{"size":"huge"}`:                 "medium",
		`{"depth":"deep"}`:                "depth",
		`{"size":"small"`:                 "JSON",
		widened("{}", "%c\x00"):           "UTF-8",
	} {
		wantWords(t, c.Post(harness.AcquirePath, body).Want(t, 400, "detail.code", "REQUEST_UNREADABLE").Field("message"), cause)
	}
	wantWords(t, c.Post(harness.AcquirePath, gzipped("{}"), "Content-Encoding: gzip").Want(t, 400).Field("message"), "compress")
	for _, chunked := range []bool{false, true} {
		form := requestForm{method: "POST", path: harness.AcquirePath, body: "{}" + strings.Repeat(" ", 1023), chunked: chunked}
		form.send(t, c).Want(t, 413, "code", "REQUEST_UNREADABLE")
	}
	wantDelivered(t, pool, 0)
	c.Post(harness.AcquirePath, "{}"+strings.Repeat(" ", 1022)).Want(t, 200)
	wantUse(t, c, "ceiling", 1)
}
