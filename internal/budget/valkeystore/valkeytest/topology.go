//go:build unix

package valkeytest

import (
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

var clusterNode = []string{"cluster-enabled yes", "cluster-require-full-coverage no"}

// Cluster starts three primaries that share all slots.
func Cluster(t harness.T) []*Server {
	t.Helper()
	const slots = 16384
	nodes := make([]*Server, 3)
	for i := range nodes {
		nodes[i] = Start(t, clusterNode...)
		nodes[i].Do("CLUSTER", "ADDSLOTSRANGE", strconv.Itoa(i*slots/3), strconv.Itoa((i+1)*slots/3-1))
		nodes[i].Do("CLUSTER", "SET-CONFIG-EPOCH", strconv.Itoa(i+1))
		for _, other := range nodes[:i] {
			nodes[i].meet(other)
		}
	}
	for _, node := range nodes {
		node.Await(fmt.Sprint("cluster_slots_ok:", slots), "CLUSTER", "INFO")
		node.Await("cluster_state:ok", "CLUSTER", "INFO")
	}
	return nodes
}

func (s *Server) meet(other *Server) {
	host, port, _ := net.SplitHostPort(other.Addr)
	s.Do("CLUSTER", "MEET", host, port)
}

// Follow gives one of a cluster's nodes a replica, and returns once the cluster
// would promote that within seconds.
func Follow(nodes []*Server, primary *Server) *Server {
	replica, id := Start(primary.t, clusterNode...), primary.Do("CLUSTER", "MYID").(string)
	for _, node := range nodes {
		replica.meet(node)
		replica.Await(node.Do("CLUSTER", "MYID").(string), "CLUSTER", "NODES")
	}
	replica.Do("CLUSTER", "REPLICATE", id)
	replica.Await("master_link_status:up", "INFO", "replication")
	for _, node := range append([]*Server{replica}, nodes...) {
		node.Await(replica.Addr, "CLUSTER", "REPLICAS", id)
		node.Do("CONFIG", "SET", "cluster-node-timeout", "3000")
	}
	return replica
}

// MasterSet is the name under which a Replicated's Sentinel knows its servers.
const MasterSet = "budget"

// Replicated is a primary and its replica. Outside a cluster, a Sentinel watches them.
type Replicated struct {
	Primary, Replica, Sentinel *Server
}

// Replicate starts a Replicated, and returns once it could fail over.
func Replicate(t harness.T) Replicated {
	t.Helper()
	primary := Start(t)
	return Watch(primary, Start(t, "replicaof "+strings.Replace(primary.Addr, ":", " ", 1)))
}

// Watch starts a Sentinel, with more lines of config, and returns once it could promote the replica.
func Watch(primary, replica *Server, config ...string) Replicated {
	r := Replicated{Primary: primary, Replica: replica}
	host, port, _ := net.SplitHostPort(primary.Addr)
	replica.Await("master_link_status:up", "INFO", "replication")
	r.Sentinel = create(primary.t, Redis, append([]string{
		fmt.Sprintf("sentinel monitor %s %s %s 1", MasterSet, host, port),
		fmt.Sprintf("sentinel down-after-milliseconds %s 3000", MasterSet),
		fmt.Sprintf("sentinel failover-timeout %s 5000", MasterSet),
	}, config...), "--sentinel")
	r.Sentinel.Start()
	r.Sentinel.Await("master-link-status:ok", "SENTINEL", "REPLICAS", MasterSet)
	return r
}

// URL returns the Sentinel's address as a store's URL.
func (r Replicated) URL() string { return r.Sentinel.URL() + "?master_set=" + MasterSet }

// CatchUp waits until the replica has all that the primary has now.
func (r Replicated) CatchUp() {
	written := r.Primary.figure("master_repl_offset")
	harness.Eventually(r.Primary.t, "the replica to catch up", func() bool { return r.Replica.figure("master_repl_offset") >= written })
}

// Holder returns the node of a cluster that holds a key.
func Holder(nodes []*Server, key string) *Server {
	for _, node := range nodes {
		if _, err := node.try("EXISTS", key); err == nil {
			return node
		}
	}
	nodes[0].t.Fatalf("no node holds %s", key)
	return nil
}

// MoveSlot moves the slot of a key to another node, one key at a time.
func MoveSlot(nodes []*Server, key string, to *Server) {
	from := Holder(nodes, key)
	slot, toID := fmt.Sprint(from.Do("CLUSTER", "KEYSLOT", key)), to.Do("CLUSTER", "MYID").(string)
	to.Do("CLUSTER", "SETSLOT", slot, "IMPORTING", from.Do("CLUSTER", "MYID").(string))
	from.Do("CLUSTER", "SETSLOT", slot, "MIGRATING", toID)
	host, port, _ := net.SplitHostPort(to.Addr)
	for {
		keys := from.Do("CLUSTER", "GETKEYSINSLOT", slot, "1").([]any)
		if len(keys) == 0 {
			break
		}
		from.Do("MIGRATE", host, port, keys[0].(string), "0", "10000")
	}
	for _, node := range append([]*Server{to, from}, nodes...) {
		node.Do("CLUSTER", "SETSLOT", slot, "NODE", toID)
	}
}
