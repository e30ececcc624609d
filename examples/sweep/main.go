// Command sweep searches for the best launch angle of a ball, and pays for each
// angle that it tries with a combo from a budget key.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"time"

	"github.com/caddy-budget/caddy-budget/budgetkey"
)

var (
	url     = flag.String("url", "http://127.0.0.1:8080/api/sweep-key", "the key server")
	keyFile = flag.String("keys", "sweep-keys.json", "the server's public keys; a real program embeds them")
	device  = flag.String("device", "", "a name for this machine (default: its host name)")
	license = flag.String("license", "", "a licence key")
	combos  = flag.Int("combos", 100, "how many angles to try")
	batch   = flag.Int("batch", 20, "how many to pay for at a time")
	wait    = flag.Bool("wait", true, "wait when keys are rate limited, instead of giving up")
	observe = flag.Bool("observe", false, "only report what would have been refused")
	timeout = flag.Duration("timeout", budgetkey.DefaultTimeout, "how long to wait for the server")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if *combos < 1 || *batch < 1 {
		log.Fatal("-combos and -batch must be 1 or more")
	}
	client, err := newClient()
	if err != nil {
		log.Fatal(err)
	}
	var best, farthest float64
	for done := 0; done < *combos; {
		n := min(*batch, *combos-done)
		if err := pay(context.Background(), client, n); err != nil {
			log.Fatalf("Stopped after %d combos. %v", done, err)
		}
		for end := done + n; done < end; done++ {
			angle := 90 * float64(done) / float64(*combos)
			if distance := throw(angle); distance > farthest {
				best, farthest = angle, distance
			}
		}
	}
	fmt.Printf("Swept %d combos: %.1f degrees throws farthest, %.1f m.\n", *combos, best, farthest)
}

func newClient() (*budgetkey.Client, error) {
	list, err := os.ReadFile(*keyFile)
	if err != nil {
		return nil, err
	}
	keys, err := budgetkey.ParsePublicKeys(list)
	if err != nil {
		return nil, err
	}
	if *device == "" {
		if *device, err = os.Hostname(); err != nil {
			return nil, err
		}
	}
	// The program's name keeps this hash from matching that of any other program.
	config := budgetkey.Config{URL: *url, PublicKeys: keys, DeviceHash: hash("sweep " + *device), Version: "1.0.0", Timeout: *timeout}
	if *license != "" {
		config.LicenseHash = hash(*license)
	}
	if *observe {
		config.Observe = func(n int, refusal error) { log.Printf("Would have refused %d combos. %v", n, refusal) }
	}
	return budgetkey.New(config)
}

func hash(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// pay waits out a rate limit. Every other refusal is for the user to read.
func pay(ctx context.Context, client *budgetkey.Client, n int) error {
	for {
		err := client.Spend(ctx, n)
		limited, ok := errors.AsType[*budgetkey.RateLimitedError](err)
		if !ok || !*wait {
			return err
		}
		log.Printf("Waiting %s for the next key.", limited.RetryAfter)
		time.Sleep(limited.RetryAfter)
	}
}

// throw returns how far a ball flies at 20 m/s from a height of 2 m.
func throw(degrees float64) float64 {
	const speed, height, gravity = 20, 2, 9.81
	sin, cos := math.Sincos(degrees * math.Pi / 180)
	up := speed * sin
	return speed * cos * (up + math.Sqrt(up*up+2*gravity*height)) / gravity
}
