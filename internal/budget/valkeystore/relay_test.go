//go:build unix

package valkeystore

import (
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// relay passes connections on to a real server, and can lose or delay what they carry.
type relay struct {
	url string
	// lose is how many more replies to a budget's script it drops, with their connections.
	lose  atomic.Int64
	delay atomic.Int64
	// cut closes new connections at once.
	cut atomic.Bool
	// sendsLeft, if it is above 0, counts down the sends that reach the server.
	// After the last, the relay is cut.
	sendsLeft atomic.Int64
	// With inRounds, replies wait until the client has sent all that it can without
	// them. rounds then counts the round trips that follow one another.
	inRounds      atomic.Bool
	rounds, sends atomic.Int64
}

func newRelay(t *testing.T, target string) *relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	r := &relay{url: "redis://" + listener.Addr().String()}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go r.serve(client, target)
		}
	}()
	return r
}

func (r *relay) serve(client net.Conn, target string) {
	defer client.Close()
	if r.cut.Load() {
		return
	}
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	go r.send(client, server)
	for replies := receive(server); ; {
		text, open := <-replies
		if !open || (strings.Contains(text, "\r\ndone\r\n") || strings.Contains(text, "\r\nrepeated\r\n")) && r.lose.Add(-1) >= 0 {
			return
		}
		if r.inRounds.Load() {
			text += r.restOfRound(replies)
		}
		time.Sleep(time.Duration(r.delay.Load()))
		if _, err := client.Write([]byte(text)); err != nil {
			return
		}
	}
}

func (r *relay) send(client, server net.Conn) {
	defer server.Close()
	for text := range receive(client) {
		r.sends.Add(1)
		if _, err := server.Write([]byte(text)); err != nil {
			return
		}
		if r.sendsLeft.Add(-1) == 0 {
			r.cut.Store(true)
			return
		}
	}
}

// restOfRound collects replies until neither side has sent anything for a moment.
func (r *relay) restOfRound(replies <-chan string) (rest string) {
	r.rounds.Add(1)
	for sends, size := int64(-1), -1; sends != r.sends.Load() || size != len(rest); {
		sends, size = r.sends.Load(), len(rest)
		time.Sleep(15 * time.Millisecond)
		for len(replies) > 0 {
			rest += <-replies
		}
	}
	return rest
}

func receive(from net.Conn) <-chan string {
	received := make(chan string, 4096)
	go func() {
		defer close(received)
		for buffer := make([]byte, 1<<16); ; {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			received <- string(buffer[:n])
		}
	}()
	return received
}
