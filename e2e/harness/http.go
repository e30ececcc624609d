package harness

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// Client sends the tests' requests. It follows no redirect, uses no proxy and
// leaves compressed bodies as they are.
var Client = &http.Client{
	Transport:     &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	Timeout:       Patience,
}

// Response is an answer with its whole body. If there was none, Status is 0.
type Response struct {
	Status int
	Header http.Header
	Body   string
	Err    error
}

func (r Response) String() string {
	if r.Err != nil {
		return fmt.Sprintf("%d %v", r.Status, r.Err)
	}
	return fmt.Sprintf("%d %.1000s", r.Status, r.Body)
}

// Field returns the member of the JSON body at a path such as "detail.code" or
// "limits.0.used": a string as it is, and anything else as JSON. A member that
// is missing gives "".
func (r Response) Field(path string) string {
	value := json.RawMessage(r.Body)
	for name := range strings.SplitSeq(path, ".") {
		var object map[string]json.RawMessage
		var array []json.RawMessage
		if i, err := strconv.Atoi(name); err == nil && json.Unmarshal(value, &array) == nil && i < len(array) {
			value = array[i]
		} else if json.Unmarshal(value, &object) == nil {
			value = object[name]
		} else {
			return ""
		}
	}
	var text *string
	if json.Unmarshal(value, &text) == nil && text != nil {
		return *text
	}
	return string(value)
}

// Want checks the status, and the Field at each path against the value after it.
func (r Response) Want(t T, status int, pathsAndValues ...string) Response {
	t.Helper()
	if r.Status != status || r.Err != nil {
		t.Fatalf("want status %d, got %v", status, r)
	}
	for pair := range slices.Chunk(pathsAndValues, 2) {
		if got := r.Field(pair[0]); got != pair[1] {
			t.Errorf("%s is %q, want %q, in %v", pair[0], got, pair[1], r)
		}
	}
	return r
}

// Decode reads the JSON body into v.
func (r Response) Decode(t T, v any) {
	t.Helper()
	if err := json.Unmarshal([]byte(r.Body), v); err != nil {
		t.Fatalf("%v in the answer %v", err, r)
	}
}

// Send makes a request, and may be called from any goroutine. Headers are
// "Name: value". A body is sent as JSON unless a header says otherwise.
func Send(ctx context.Context, method, url, body string, headers ...string) Response {
	request, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return Response{Err: err}
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ":")
		request.Header.Add(name, strings.TrimPrefix(value, " "))
	}
	if body != "" && request.Header["Content-Type"] == nil {
		request.Header.Set("Content-Type", "application/json")
	}
	if host := request.Header.Get("Host"); host != "" {
		request.Host = host
	}
	return Do(request)
}

// Do sends a prepared request.
func Do(request *http.Request) Response {
	response, err := Client.Do(request)
	if err != nil {
		return Response{Err: err}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return Response{Status: response.StatusCode, Header: response.Header, Body: string(body), Err: err}
}

// Send makes a request to the site at URL.
func (c *Caddy) Send(method, path, body string, headers ...string) Response {
	return Send(context.Background(), method, c.URL+path, body, headers...)
}

// Get is Send with GET.
func (c *Caddy) Get(path string, headers ...string) Response {
	return c.Send(http.MethodGet, path, "", headers...)
}

// Post is Send with POST.
func (c *Caddy) Post(path, body string, headers ...string) Response {
	return c.Send(http.MethodPost, path, body, headers...)
}

// Acquire asks the pool for a stamp. An empty origin sends no Origin header.
func (c *Caddy) Acquire(origin, size string, headers ...string) Response {
	if origin != "" {
		headers = append([]string{"Origin: " + origin}, headers...)
	}
	return c.Post(AcquirePath, fmt.Sprintf(`{"size":%q}`, size), headers...)
}

// Admin makes a request to the admin endpoint.
func (c *Caddy) Admin(method, path, body string) Response {
	// Caddy replaces the admin server at each load, so a kept connection may be stale.
	return Send(context.Background(), method, c.AdminURL+path, body, "Connection: close")
}

// Parallel makes n calls at once, and counts the answers by status.
func Parallel(n int, call func(i int) Response) map[int]int {
	var (
		mu       sync.Mutex
		calls    sync.WaitGroup
		statuses = map[int]int{}
	)
	for i := range n {
		calls.Go(func() {
			status := call(i).Status
			mu.Lock()
			defer mu.Unlock()
			statuses[status]++
		})
	}
	calls.Wait()
	return statuses
}
