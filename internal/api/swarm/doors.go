package swarm

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
	"sync"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
)

// links holds the *link of each Bee address that a config has named.
var links sync.Map

// linkAt returns the same link for all usual spellings of an address.
func linkAt(address *url.URL) *link {
	host, port := hostAndPort(address)
	if host == "localhost" {
		host = "127.0.0.1"
	}
	key := [...]string{address.Scheme, address.User.String(), host, port, prefixOf(address)}
	l, _ := links.LoadOrStore(key, &link{node: &node{base: address}})
	return l.(*link)
}

// prefixOf returns the path before Bee's routes, which are the same with and without /v1.
func prefixOf(address *url.URL) string {
	return strings.TrimSuffix(strings.TrimRight(address.Path, "/"), "/v1")
}

func hostAndPort(address *url.URL) (host, port string) {
	port = "80"
	if address.Scheme == "https" {
		port = "443"
	}
	return cmp.Or(strings.ToLower(address.Hostname()), "localhost"), cmp.Or(address.Port(), port)
}

// walletDoors returns one door of each bee budget that names the link's node.
func (l *link) walletDoors(all []api.Door) (wallets []api.Door) {
	for _, door := range all {
		w, isWallet := door.API().(*walletAPI)
		known := func(other api.Door) bool { return other.Budget().Name == door.Budget().Name }
		if isWallet && w.link == l && !slices.ContainsFunc(wallets, known) {
			wallets = append(wallets, door)
		}
	}
	return wallets
}

// Link implements api.Linker.
func (w *walletAPI) Link(own api.Door, all []api.Door) error {
	w.shadow = own.Budget().Shadow
	for _, door := range w.link.walletDoors(all) {
		w.budgets = append(w.budgets, door.Budget())
	}
	return w.checkNotOwn(own)
}

// Link implements api.Linker.
func (s *stampsAPI) Link(own api.Door, all []api.Door) error {
	s.own = own
	isWallet := func(door api.Door) bool { _, is := door.API().(*walletAPI); return is }
	switch wallets := s.link.walletDoors(all); {
	case len(wallets) == 1:
		s.wallet, own.Budget().PaidBy = wallets[0], wallets[0].Budget().Name
	case len(wallets) == 0 && slices.ContainsFunc(all, isWallet):
		logs.Logger().Warn("no bee budget has this budget's Bee address, so it is linked to none; if they mean one node, write the address alike in both",
			zap.String("budget", own.Budget().Name))
	case len(wallets) > 1:
		logs.Logger().Warn("several bee budgets name this budget's Bee node, so it is linked to none of them", zap.String("budget", own.Budget().Name))
	}
	return nil
}

// checkNotOwn rejects a Bee address that leads back to the door.
func (w *walletAPI) checkNotOwn(door api.Door) error {
	address := w.link.node.base
	host, port := hostAndPort(address)
	for _, listen := range door.Listens() {
		listenHost, listenPort, _ := net.SplitHostPort(listen)
		if listenPort == port && prefixOf(address) == "" && reaches(host, listenHost) {
			return fmt.Errorf("the address of Bee, %s, is that of this wallet door, so each request would come back to it for ever; "+
				"name the Bee node itself here, and the wallet door only in the pool's SWARM_BEE_API_URL", address.Host)
		}
	}
	return nil
}

// reaches reports whether a connection to host arrives at a listener of this machine on listenHost.
func reaches(host, listenHost string) bool {
	listening := resolve(listenHost)
	everywhere := listenHost == "" || slices.ContainsFunc(listening, net.IP.IsUnspecified)
	if everywhere {
		interfaces, _ := net.InterfaceAddrs() // without them, loopback is still found
		for _, address := range interfaces {
			if network, ok := address.(*net.IPNet); ok {
				listening = append(listening, network.IP)
			}
		}
	}
	return slices.ContainsFunc(resolve(host), func(ip net.IP) bool {
		if ip.IsUnspecified() {
			ip = net.IPv4(127, 0, 0, 1)
		}
		return everywhere && ip.IsLoopback() || slices.ContainsFunc(listening, ip.Equal)
	})
}

// resolve returns no address for a name that is not known yet, such as that of a container that starts later.
func resolve(host string) []net.IP {
	ctx, cancel := context.WithTimeout(context.Background(), budget.Patience)
	defer cancel()
	ips, _ := net.DefaultResolver.LookupIP(ctx, "ip", host)
	return ips
}
