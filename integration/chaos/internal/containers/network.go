package containers

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
)

// A filter is one network fault: an nftables table in each container that it touches.
//
// A cut is made at both ends of a link, so it holds while either restarts. Loss
// is made only on arrival, since a sender is told of what its own kernel drops.
type filter struct {
	cluster *Cluster
	table   string
	// loss is the percentage of packets to drop, or 0 for a cut.
	loss int
	// arriving and leaving hold, for each node, expressions that match the packets to drop.
	arriving, leaving map[*node][]string
	// quiet has the links that may carry nothing of their own accord.
	quiet []link
}

type link struct{ from, to *node }

func (c *Cluster) addFilter(ctx context.Context, fault nemesis.Fault, rng *rand.Rand) (nemesis.Effect, error) {
	c.tables++
	f := &filter{cluster: c, table: fmt.Sprint("fault", c.tables), arriving: map[*node][]string{}, leaving: map[*node][]string{}}
	if fault.Kind == nemesis.Loss {
		f.loss = 10 + rng.IntN(31)
	}
	both := fault.Kind != nemesis.OneWay
	for _, n := range c.lookup(fault.Nodes...) {
		for _, peer := range c.lookup(fault.Peers...) {
			f.block(n, peer)
			if both {
				f.block(peer, n)
			}
			if fault.Kind == nemesis.Partial {
				f.quiet = append(f.quiet, link{n, peer})
			}
		}
		// The host has no rules, and its probes of the HTTP port still pass.
		if fault.Clients {
			f.leaving[n] = append(f.leaving[n], fmt.Sprintf("ip daddr %s tcp sport %d", c.gateway, thriftPort))
		}
		if fault.Clients && both {
			f.arriving[n] = append(f.arriving[n], fmt.Sprintf("ip saddr %s tcp dport %d", c.gateway, thriftPort))
		}
	}
	c.filters = append(c.filters, f)
	for _, n := range f.running() {
		if err := f.install(ctx, n); err != nil {
			return nil, err
		}
	}
	return f, nil
}

func (f *filter) block(from, to *node) {
	f.arriving[to] = append(f.arriving[to], "ip saddr "+from.ip.String())
	if f.loss == 0 {
		f.leaving[from] = append(f.leaving[from], "ip daddr "+to.ip.String())
	}
}

func (f *filter) touches(n *node) bool { return len(f.arriving[n])+len(f.leaving[n]) > 0 }

// running lists the nodes that now have the table.
func (f *filter) running() []*node {
	return slices.DeleteFunc(slices.Clone(f.cluster.nodes), func(n *node) bool { return n.netns == "" || !f.touches(n) })
}

// install adds the table to a node, if the fault touches it. A packet is first
// counted and marked, and dropped only when every table has seen it, so that one
// fault does not hide the evidence of another.
func (f *filter) install(ctx context.Context, n *node) error {
	if !f.touches(n) {
		return nil
	}
	chance := ""
	if f.loss > 0 {
		chance = fmt.Sprintf(" numgen random mod 100 < %d", f.loss)
	}
	var rules strings.Builder
	for hook, matches := range map[string][]string{"input": f.arriving[n], "output": f.leaving[n]} {
		fmt.Fprintf(&rules, "chain mark_%[1]s {\ntype filter hook %[1]s priority 0\n", hook)
		for _, match := range matches {
			fmt.Fprintf(&rules, "%s%s counter meta mark set 1\n", match, chance)
		}
		fmt.Fprintf(&rules, "}\nchain drop_%[1]s {\ntype filter hook %[1]s priority 1\nmeta mark 1 drop\n}\n", hook)
	}
	_, err := n.nft(ctx, fmt.Sprintf("table ip %s {\n%s}", f.table, &rules))
	return err
}

// Confirm implements nemesis.Effect.
func (f *filter) Confirm(ctx context.Context) (string, error) {
	counter, dropped := regexp.MustCompile(`counter packets (\d+)`), 0
	for _, n := range f.running() {
		listing, err := n.nft(ctx, "list table ip "+f.table)
		if err != nil {
			return "", err
		}
		for _, match := range counter.FindAllStringSubmatch(listing, -1) {
			packets, err := strconv.Atoi(match[1])
			if err != nil {
				return "", err
			}
			dropped += packets
		}
	}
	if dropped == 0 {
		f.probe(ctx)
		return "", errors.New("no packet has been dropped")
	}
	return fmt.Sprint("packets dropped: ", dropped), nil
}

// probe gives the counters a packet to count. A partial cut may part only nodes
// with nothing to say to each other, such as a metastore follower and a bookie.
func (f *filter) probe(ctx context.Context) {
	for _, l := range f.quiet {
		if l.from.netns != "" && l.to.netns != "" {
			// The send fails if the cut holds, and the counters are the judge of that.
			_, _ = run(ctx, "", "nsenter", "--net="+l.from.netns, "bash", "-c", fmt.Sprintf("echo >/dev/udp/%s/%d", l.to.ip, thriftPort))
			return
		}
	}
}

// Heal implements nemesis.Effect.
func (f *filter) Heal(ctx context.Context) error {
	f.cluster.filters = slices.DeleteFunc(f.cluster.filters, func(other *filter) bool { return other == f })
	var all error
	for _, n := range f.running() {
		_, err := n.nft(ctx, "delete table ip "+f.table)
		all = errors.Join(all, err)
	}
	return all
}

// nft runs a script in the node's network namespace. That is named by its path,
// since a process id could come to mean another's.
func (n *node) nft(ctx context.Context, script string) (string, error) {
	out, err := run(ctx, script+"\n", "nsenter", "--net="+n.netns, "nft", "--file", "-")
	if err != nil {
		return "", fmt.Errorf("in %s: %w", n.Name, err)
	}
	return out, nil
}
