// Package containers is a cluster of Docker containers, with TLS and tokens on, that can be harmed.
//
// Each cluster has a network of its own with no route out, and a directory of its
// own with a small file system for each bookie, so several can run side by side.
// Packet filters go inside the containers' network namespaces, never the host's,
// and name only the cluster's addresses. Close removes all that Start made.
package containers

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/trust"
)

// label marks the containers and the network, with the cluster's name as its value.
const label = "quire.chaos"

// A Cluster implements nemesis.Cluster.
type Cluster struct {
	name, image, dir string
	// gateway is the host's address on the network, and so the clients'.
	gateway netip.Addr
	// undo holds what Close must do, last first.
	undo []func(context.Context) error

	// filters holds the network faults in force. A container loses them when it stops.
	filters []*filter
	tables  int
	http    http.Client
	secrets *secrets.Secrets
	trust   *trust.Credentials

	// mu guards changes to nodes against dial.
	mu    sync.Mutex
	nodes []*node
}

// Start starts three metastore nodes, four bookies and two brokers from an
// image, without waiting until they are ready. The fourth bookie gives repair
// somewhere to copy to.
func Start(ctx context.Context, image string) (_ *Cluster, err error) {
	if err := checkHost(ctx); err != nil {
		return nil, err
	}
	c := &Cluster{name: "quire-chaos-" + strings.ToLower(rand.Text()[:8])}
	defer func() {
		if err != nil {
			err = errors.Join(err, c.Close())
		}
	}()
	// By its id, since another build may take the name during the run.
	if c.image, err = docker(ctx, "image", "inspect", "--format", "{{.Id}}", image); err != nil {
		return nil, fmt.Errorf("chaos needs the image that make image builds: %w", err)
	}
	if c.dir, err = os.MkdirTemp("", c.name+"-"); err != nil {
		return nil, err
	}
	c.undo = append(c.undo, func(context.Context) error { return os.RemoveAll(c.dir) })
	if err := c.createSecrets(); err != nil {
		return nil, err
	}
	c.http.Transport = &http.Transport{DialContext: c.secrets.Monitor(c.dial), DisableKeepAlives: true}
	if err := c.createNetwork(ctx); err != nil {
		return nil, err
	}
	for _, role := range slices.Concat(
		slices.Repeat([]nemesis.Role{nemesis.Metastore}, 3),
		slices.Repeat([]nemesis.Role{nemesis.Bookie}, 4),
		slices.Repeat([]nemesis.Role{nemesis.Broker}, 2),
	) {
		c.newNode(role)
	}
	for _, n := range c.nodes {
		if err := c.launch(ctx, n); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// createSecrets makes the cluster's certificates, and lets the containers read the nodes'.
func (c *Cluster) createSecrets() (err error) {
	dir := filepath.Join(c.dir, "secrets")
	if err := trust.Create(dir, nil); err != nil {
		return err
	}
	if err := backdate(dir); err != nil {
		return err
	}
	if c.secrets, err = secrets.Open(dir); err != nil {
		return err
	}
	if c.trust, err = trust.Load(c.secrets.NodeDir(), slog.New(slog.DiscardHandler)); err != nil {
		return err
	}
	return filepath.WalkDir(c.secrets.NodeDir(), func(path string, _ fs.DirEntry, err error) error {
		return cmp.Or(err, os.Chown(path, user, user))
	})
}

// createNetwork makes a network on which addresses can be fixed. Docker allows
// that only in a subnet that was asked for, so it is first made to choose one that
// is free. Another run may take that in between.
func (c *Cluster) createNetwork(ctx context.Context) error {
	create := []string{"network", "create", "--internal", "--label", label + "=" + c.name, c.name}
	remove := func(ctx context.Context) error {
		id, err := docker(ctx, "network", "ls", "--quiet", "--filter", "label="+label+"="+c.name)
		if id != "" {
			_, err = docker(ctx, "network", "rm", id)
		}
		return err
	}
	c.undo = append(c.undo, remove)
	var taken error
	for range 10 {
		if _, err := docker(ctx, create...); err != nil {
			return err
		}
		text, err := docker(ctx, "network", "inspect", "--format", "{{(index .IPAM.Config 0).Subnet}}", c.name)
		if err != nil {
			return err
		}
		subnet, err := netip.ParsePrefix(text)
		if err != nil {
			return err
		}
		if err := remove(ctx); err != nil {
			return err
		}
		c.gateway = subnet.Addr().Next()
		if _, taken = docker(ctx, append(create, "--subnet", text, "--gateway", c.gateway.String())...); taken == nil {
			break
		}
	}
	return taken
}

// Name begins the names of the cluster's containers, network and directory.
func (c *Cluster) Name() string { return c.name }

// Close removes the containers, their disks and the network, in whatever state they are.
func (c *Cluster) Close() error {
	ctx := context.Background()
	ids, err := docker(ctx, "ps", "--all", "--quiet", "--filter", "label="+label+"="+c.name)
	// One command would remove them all at once. Docker 20.10 may then miscount the network's endpoints, and refuse for
	// good to remove it.
	for id := range strings.FieldsSeq(ids) {
		_, failure := docker(ctx, "rm", "--force", id)
		err = errors.Join(err, failure)
	}
	for _, undo := range slices.Backward(c.undo) {
		err = errors.Join(err, undo(ctx))
	}
	c.undo = nil
	return err
}

// Nodes implements nemesis.Cluster.
func (c *Cluster) Nodes() []nemesis.Node {
	var nodes []nemesis.Node
	for _, n := range c.nodes {
		if !n.removed {
			nodes = append(nodes, n.Node)
		}
	}
	return nodes
}

// addrs lists the Thrift addresses of a role.
func (c *Cluster) addrs(role nemesis.Role) []string {
	var addrs []string
	for _, n := range c.Nodes() {
		if n.Role == role {
			addrs = append(addrs, n.Addr)
		}
	}
	return addrs
}

// lookup returns the cluster's own record of each node.
func (c *Cluster) lookup(nodes ...nemesis.Node) []*node {
	return slices.DeleteFunc(slices.Clone(c.nodes), func(n *node) bool { return !slices.Contains(nodes, n.Node) })
}

// ClientConfig implements nemesis.Cluster.
func (c *Cluster) ClientConfig() client.Config {
	return c.secrets.Admin(client.Config{Brokers: c.addrs(nemesis.Broker), Dial: c.dial})
}

// ServerTLS implements nemesis.Cluster.
func (c *Cluster) ServerTLS() *tls.Config { return c.trust.ServerConfig() }

// DialAsNode implements nemesis.Cluster.
func (c *Cluster) DialAsNode(ctx context.Context, network, addr string) (net.Conn, error) {
	return c.trust.Dial(c.dial)(ctx, network, addr)
}

// dial reaches the cluster's nodes and nothing else. It does so from the gateway's
// address, so that once the network has gone it fails and takes no other route.
func (c *Cluster) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	to, err := netip.ParseAddrPort(addr)
	c.mu.Lock()
	known := err == nil && slices.ContainsFunc(c.nodes, func(n *node) bool { return n.ip == to.Addr() })
	c.mu.Unlock()
	if !known {
		return nil, fmt.Errorf("%s is not a node of %s", addr, c.name)
	}
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: c.gateway.AsSlice()}}
	return dialer.DialContext(ctx, network, addr)
}

// Add implements nemesis.Cluster.
func (c *Cluster) Add(ctx context.Context, role nemesis.Role) (nemesis.Node, error) {
	n := c.newNode(role)
	return n.Node, c.launch(ctx, n)
}

// Remove implements nemesis.Cluster. The stopped container stays, for its log.
func (c *Cluster) Remove(ctx context.Context, node nemesis.Node) error {
	n := c.lookup(node)[0]
	n.removed = true
	return n.terminate(ctx)
}

// SaveLogs implements nemesis.Cluster.
func (c *Cluster) SaveLogs(ctx context.Context, dir string) error {
	var all error
	for _, n := range c.nodes {
		all = errors.Join(all, n.saveLog(ctx, filepath.Join(dir, n.Name+".log")))
	}
	return all
}
