package budgetkey

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"

	"github.com/go-json-experiment/json"
)

// maxAnswer is far more than any key or refusal takes.
const maxAnswer = 64 << 10

// fetch asks for a key that covers n, and checks that it answers this request.
func (c *Client) fetch(ctx context.Context, n int64) (Key, error) {
	ctx, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	request := c.request
	request.RequestedCombos, request.Nonce = n, rand.Text()

	status, answer, err := c.post(ctx, &request)
	switch {
	case err != nil && ctx.Err() != nil:
		return Key{}, c.noAnswer()
	case err != nil:
		return Key{}, &OfflineError{err}
	case status != http.StatusOK:
		return Key{}, errorOf(status, answer)
	}
	key, err := Verify(answer, c.config.PublicKeys)
	switch {
	case err != nil:
		return Key{}, err
	case key.DeviceHash != request.DeviceHash:
		return Key{}, invalid("it is for another device")
	case key.Nonce != request.Nonce:
		return Key{}, invalid("it answers another request")
	case key.Combos < n && key.Combos != Unlimited:
		return Key{}, invalid("it is good for fewer combos than were asked for")
	}
	return key, nil
}

func (c *Client) post(ctx context.Context, request *Request) (status int, answer []byte, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return 0, nil, err
	}
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, c.config.URL, bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	r.Header.Set("Content-Type", "application/json")
	response, err := c.config.HTTPClient.Do(r)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	answer, err = io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	return response.StatusCode, answer, err
}

func (c *Client) noAnswer() error {
	return &OfflineError{fmt.Errorf("the server did not answer within %s", c.config.Timeout)}
}
