// Command chat runs a chat page with a dollar budget, in front of a stand-in
// provider that costs nothing. Run it from the root of the checkout.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddy-budget/caddy-budget/caddymodule"
	"github.com/caddy-budget/caddy-budget/examples/chat/standin"
)

func main() {
	port := flag.String("port", "8080", "the port of the page")
	flag.Parse()
	if err := run(*port); err != nil {
		log.New(os.Stderr, "", 0).Fatal(err) // Caddy takes the standard logger over
	}
}

func run(port string) error {
	caddyfile, err := os.ReadFile("examples/chat/Caddyfile")
	if err != nil {
		return fmt.Errorf("%w; run this from the root of the checkout", err)
	}
	data, err := os.MkdirTemp("", "chat")
	if err != nil {
		return err
	}
	defer os.RemoveAll(data)
	provider := startProvider()
	defer provider.Close()

	err = errors.Join(os.Setenv("PORT", port), os.Setenv("DATA", data), os.Setenv("PROVIDER", provider.URL), os.Setenv("PROVIDER_KEY", standin.Key))
	if err != nil {
		return err
	}
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt(caddyfile, nil)
	if err != nil {
		return err
	}
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := caddy.Load(config, true); err != nil {
		return err
	}
	fmt.Printf("Open http://127.0.0.1:%s/ in a browser. Ctrl+C ends the example.\n", port)
	<-interrupted.Done()
	return caddy.Stop()
}

func startProvider() *httptest.Server {
	provider := &standin.Provider{Script: func(*http.Request) standin.Script {
		return standin.Script{Output: 300, Before: func(int) { time.Sleep(30 * time.Millisecond) }}
	}}
	routes := http.NewServeMux()
	routes.Handle("/v1/", provider)
	routes.HandleFunc("/bill", func(w http.ResponseWriter, _ *http.Request) {
		total, _ := provider.Total("")
		fmt.Fprint(w, total.Price)
	})
	return httptest.NewServer(routes)
}
