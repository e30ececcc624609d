package main

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
)

// modelScenarios are calls to a language model under a dollar limit.
func modelScenarios() []scenario {
	const (
		site = "budget chat {\napi openai\nprice m input 2.50 cached 1.25 output 10\nmax_output 4096\n" +
			"limit site " + large + " USD per day {\nby origin\n}\n}"
		head  = `{"id":"chatcmpl-B9MBs8CjcvOU2jLn4n570S5qMJKcT","created":1741569952,"model":"m","service_tier":"default",`
		usage = `"usage":{"prompt_tokens":19,"completion_tokens":10,"total_tokens":29,"prompt_tokens_details":{"cached_tokens":0,"audio_tokens":0},` +
			`"completion_tokens_details":{"reasoning_tokens":0,"audio_tokens":0,"accepted_prediction_tokens":0,"rejected_prediction_tokens":0}}}`
		completion = head + `"object":"chat.completion","choices":[{"index":0,"message":{"role":"assistant","content":"Hello! How can I help?"},"finish_reason":"stop"}],` + usage
		chunk      = "data: " + head + `"object":"chat.completion.chunk","choices":[`
	)
	call := func(members, prompt string) []byte {
		return request(http.MethodPost, "/v1/chat/completions", `{"model":"m",`+members+`"messages":[{"role":"user","content":"`+prompt+`"}]}`, fromApp)
	}
	stream := strings.Repeat(chunk+`{"index":0,"delta":{"content":"word "},"finish_reason":null}],"usage":null}`+"\n\n", 500) +
		chunk + "]," + usage + "\n\ndata: [DONE]\n\n"
	prose := strings.Repeat(strings.Repeat("word ", 47)+`a \"quote\".\n `, 2000)
	return []scenario{
		{name: "`openai`, a small call", site: site, request: call("", "Hello!"), answer: completion},
		{name: "`openai`, a stream of 500 events", site: site, request: call(`"stream":true,`, "Hello!"), answer: stream},
		{name: "`openai`, a 500 kB prompt", site: site, request: call("", prose), answer: completion},
	}
}

// eventStream returns the HTTP response for a body of server-sent events: a chunk for each, as a provider sends them.
func eventStream(body string) []byte {
	var response bytes.Buffer
	response.WriteString("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
	for event := range strings.SplitAfterSeq(body, "\n\n") { // the last is empty, which ends the response
		fmt.Fprintf(&response, "%x\r\n%s\r\n", len(event), event)
	}
	return response.Bytes()
}
