// Package nemesis is the fault injector, as Jepsen calls it. It draws a schedule of faults from a seed, and carries it
// out on any Cluster. Package trial runs that under a workload and judges the result.
//
// A schedule stays within what a default topic is promised to survive: one disk
// at a time is damaged, until its repair is done. It never has two faults at once
// that stop the same node or touch its disk, but network faults overlap freely,
// with each other and with those.
package nemesis

import (
	"context"
	"crypto/tls"
	"net"

	"github.com/quire-mq/quire/client"
)

// A Role is what a node does.
type Role string

// The roles, named as "quire serve" names them.
const (
	Metastore Role = "metastore"
	Bookie    Role = "bookie"
	Broker    Role = "broker"
)

// A Node is one server. It keeps its name and address through every fault.
type Node struct {
	Name string
	Role Role
	// Addr is the Thrift address that it advertises.
	Addr string
}

// A Cluster is a running cluster that can be harmed. It begins with three
// metastore nodes, at least three bookies and at least two brokers. Its ledgers
// and segments should be small, and its repair grace and scrub interval a few
// seconds at most.
//
// Calls to it and to its Effects come one at a time, but for dialling.
type Cluster interface {
	// Kinds lists the faults that it supports. Scale needs only Add and Remove, and
	// Resize, LateCalls and RepeatedCalls nothing: none of them is passed to Inject.
	Kinds() []Kind
	// Nodes lists the nodes that have not been removed, running or not, oldest first.
	Nodes() []Node
	// ClientConfig gives the brokers' addresses and, if need be, credentials and a way to dial.
	ClientConfig() client.Config
	// ServerTLS lets a proxy stand in for a broker. It is nil if the cluster has no TLS.
	ServerTLS() *tls.Config
	// DialAsNode reaches the Addr of every node, since stored copies are audited too.
	DialAsNode(ctx context.Context, network, addr string) (net.Conn, error)

	// Inject begins a fault.
	Inject(ctx context.Context, fault Fault) (Effect, error)
	// Add starts a new bookie or broker, without waiting until it is ready.
	Add(ctx context.Context, role Role) (Node, error)
	// Remove stops for good a node that Add gave, and that has been drained.
	Remove(ctx context.Context, node Node) error

	// Ready returns nil if a node is running and can do its job, as /readyz does.
	// It does not wait: AwaitHealthy does.
	Ready(ctx context.Context, node Node) error
	// Metric returns the sum of one of a running node's counters or gauges.
	Metric(ctx context.Context, node Node, name string) (float64, error)
	// SaveLogs writes all that each node has logged, removed ones too, to NAME.log
	// in a directory that exists.
	SaveLogs(ctx context.Context, dir string) error
}

// An Effect is a fault that has been injected.
type Effect interface {
	// Confirm says what shows that the fault has taken effect, as in "exit code 137"
	// or "14 packets dropped". It returns an error while nothing does, and is then
	// called again. Other faults may have stopped the nodes on either side of a link.
	Confirm(ctx context.Context) (evidence string, err error)
	// Heal ends the fault, and no other, and starts any node that it stopped. It
	// waits neither for readiness nor for repair.
	Heal(ctx context.Context) error
}
