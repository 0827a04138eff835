package metastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
	"github.com/quire-mq/quire/internal/versioned"
)

// leaderlessWarnTime is how long a node is without a leader before that is worth a log line.
const leaderlessWarnTime = 2 * time.Second

// firstGreetingTime bounds the first round of greetings, which a node waits for before it takes part in Raft. It
// outlasts a silent connection, so that every peer that is up is heard.
const firstGreetingTime = 4 * time.Second

// discovery is how a node finds its peers while it has no leader, and decides whether to found a cluster, join one or
// stop.
type discovery struct {
	*Server
	addresses *addressList
	// referral is the leader's address according to the peers, for a node that Raft has not told. It is nil until the
	// first round of greetings has ended.
	referral atomic.Pointer[string]
	// mismatch is how a peer and this node disagreed over TLS at the latest greeting, if they did.
	mismatch atomic.Pointer[string]
	// confirmed is set once most of the configured nodes are seen to be of this one's cluster.
	confirmed atomic.Bool
}

// run greets the peers whenever this node is without a leader, and at first until most of them agree on its cluster and
// its log is verified.
func (d *discovery) run(ctx context.Context) {
	var (
		pause backoff.Backoff
		ledAt = time.Now()
		// warned is what the last warning said that the node waits for. Its mismatch is only noted, since the text of one may
		// hold the time.
		warned         string
		warnedMismatch bool
	)
	for {
		if d.response.Load() != nil {
			ledAt, warned = time.Now(), ""
		}
		wait := backoff.UntilTick(meta.HeartbeatInterval)
		if !d.raft.Verified() || !d.confirmed.Load() || d.response.Load() == nil {
			outlook := d.greetAll(ctx)
			if outlook.err != nil {
				d.fail(outlook.err)
				return
			}
			d.referral.Store(&outlook.leader)
			d.confirmed.CompareAndSwap(false, outlook.confirmed)
			wait = pause.Next()
			if outlook.founders != nil {
				if err := d.raft.Bootstrap(ctx, outlook.founders); err != nil {
					outlook.waiting = "to begin a new cluster: " + err.Error()
				}
			}
			mismatch := d.mismatch.Load() != nil
			isNew := outlook.waiting != warned || mismatch && !warnedMismatch
			overdue := time.Since(ledAt) > d.cfg.Env.Speedup.ShortenInTests(leaderlessWarnTime)
			if isNew && overdue && d.response.Load() == nil && ctx.Err() == nil {
				warned, warnedMismatch = outlook.waiting, mismatch
				d.cfg.Logger.Warn("the metastore has no leader", "waiting", d.withMismatch(warned))
			}
		}
		if !backoff.Sleep(ctx, wait) {
			return
		}
	}
}

// greetAll greets the nodes in this one's settings, and those that it remembers.
func (d *discovery) greetAll(ctx context.Context) peerOutlook {
	self := d.greeting()
	addrs := slices.Concat(slices.Collect(maps.Values(d.cfg.Peers)), d.cfg.Join, d.addresses.get())
	answers := d.greet(ctx, self, addrs)
	if err := d.compareLogs(self, answers); err != nil {
		return peerOutlook{err: err}
	}
	maps.DeleteFunc(answers, func(_ string, peer *metaapi.Greeting) bool { return peer.ID == self.ID })
	outlook := assessJoin(self, d.cfg.Join, answers)
	if len(d.cfg.Join) > 0 {
		return outlook
	}
	named := make(map[string]*metaapi.Greeting)
	for name, addr := range d.cfg.Peers {
		if name != self.Name && answers[addr] != nil {
			named[name] = answers[addr]
		}
	}
	found := assessPeers(self, named)
	found.leader = cmp.Or(found.leader, outlook.leader)
	return found
}

func (s *Server) greeting() *metaapi.Greeting {
	self := s.directory.Self()
	self.HasLog, self.Leader = s.raft.HasLog(), s.leaderAddr()
	s.raft.Describe(self)
	return self
}

// compareLogs gives Raft one round of answers to check this node's log against. It returns an error if an older process
// is running on a copy of this node's directory.
func (d *discovery) compareLogs(self *metaapi.Greeting, answers map[string]*metaapi.Greeting) error {
	var peers []*metaapi.Greeting
	for _, peer := range answers {
		// A directory may have been copied before it knew its cluster.
		knowsThis := slices.ContainsFunc(peer.Progress, func(p *metaapi.DiskProgress) bool { return p.Node == self.ID })
		if peer.HasLog && peer.ID != self.ID && (peer.Cluster == self.Cluster || self.Cluster == "" && knowsThis) {
			peers = append(peers, peer)
		}
		if peer.ID == self.ID && peer.Process != self.Process && peer.UptimeMs >= self.UptimeMs {
			return fmt.Errorf("is a copy of the directory that the node at %s runs on; give an empty one", peer.Address)
		}
	}
	d.raft.ComparePeers(peers)
	return nil
}

// withMismatch adds to a message the disagreement over TLS that may be its cause.
func (d *discovery) withMismatch(message string) string {
	if mismatch := d.mismatch.Load(); mismatch != nil {
		return message + ": " + *mismatch
	}
	return message
}

// greet returns the answers of the nodes at other addresses, and notes a mismatch with any.
func (d *discovery) greet(ctx context.Context, self *metaapi.Greeting, addrs []string) map[string]*metaapi.Greeting {
	limit := d.callTimeout()
	if d.referral.Load() == nil {
		limit = firstGreetingTime
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	answers := make(map[string]*metaapi.Greeting)
	var mismatches []string
	var mu sync.Mutex
	var wg sync.WaitGroup
	for _, addr := range slices.Compact(slices.Sorted(slices.Values(addrs))) {
		if addr == self.Address {
			continue
		}
		wg.Go(func() {
			answer, err := metaapi.NewPeerClient(d.pool.Conn(addr)).Hello(ctx, self)
			mu.Lock()
			defer mu.Unlock()
			switch {
			case errors.Is(err, rpc.ErrNeedsTLS):
				mismatches = append(mismatches, err.Error())
			case errors.Is(err, tlsconn.ErrUntrusted):
				mismatches = append(mismatches, err.Error()+"; every node needs the same cluster's --tls-dir")
			case err == nil && answer != nil:
				d.directory.NotePeer(answer)
				answers[addr] = answer
			}
		})
	}
	wg.Wait()
	if len(mismatches) == 0 {
		d.mismatch.Store(nil)
	} else {
		d.mismatch.Store(new(slices.Min(mismatches)))
	}
	return answers
}

// A peerOutlook is what a node concludes from its peers' answers.
type peerOutlook struct {
	// err is why the node must stop.
	err error
	// confirmed means that most of the nodes are of this one's cluster.
	confirmed bool
	// founders are the ids of the voters that this node is to bootstrap a cluster with.
	founders []string
	// leader is the address of the leader that this node should turn to.
	leader string
	// waiting says what the node waits for, should it have no leader.
	waiting string
}

// assessPeers weighs one round of answers. Only a majority can tell a node that it is in the wrong cluster, so one
// misplaced node never stops the others.
func assessPeers(self *metaapi.Greeting, answers map[string]*metaapi.Greeting) peerOutlook {
	var silent []string
	anyHasLog := self.HasLog
	clusters := make(map[string]int)
	for _, name := range self.Peers {
		peer := answers[name]
		if name == self.Name {
			peer = self
		}
		if peer == nil {
			silent = append(silent, name)
			continue
		}
		anyHasLog = anyHasLog || peer.HasLog
		if peer.Cluster != "" {
			clusters[peer.Cluster]++
		}
	}

	outlook := peerOutlook{waiting: "for an election"}
	if len(silent) > 0 {
		outlook.waiting = fmt.Sprintf("for peers %v to answer", silent)
	}
	cluster := self.Cluster
	for id, count := range clusters {
		switch majority := count > len(self.Peers)/2; {
		case majority && self.Cluster != "" && id != self.Cluster:
			err := fmt.Errorf("belongs to cluster %s, but this node's peers are of cluster %s", self.Cluster, id)
			return peerOutlook{err: err}
		case majority || len(silent) == 0 && len(clusters) == 1:
			cluster, outlook.confirmed = id, majority
		}
	}
	for _, name := range slices.Sorted(maps.Keys(answers)) {
		switch peer := answers[name]; {
		case peer.Cluster != "" && peer.Cluster == cluster && peer.Leader != "":
			outlook.leader = peer.Leader
		case peer.Cluster != "" && cluster != "" && peer.Cluster != cluster:
			outlook.waiting = fmt.Sprintf("for peer %s, which is of another cluster", name)
		case !anyHasLog && (peer.Name != name || !slices.Equal(peer.Peers, self.Peers)):
			// Nodes that disagree on who they all are could begin two clusters.
			outlook.waiting = fmt.Sprintf("for peer %s, which calls itself %s of %v, to be %s of %v",
				name, peer.Name, peer.Peers, name, self.Peers)
			return outlook
		}
	}
	if !anyHasLog && len(silent) == 0 && self.Name == self.Peers[0] {
		outlook.founders = []string{self.ID}
		for _, name := range self.Peers[1:] {
			outlook.founders = append(outlook.founders, answers[name].ID)
		}
	}
	return outlook
}

// assessJoin weighs the answers for a node that joins a cluster and never begins one. It is in the wrong cluster only
// if all that it was told to join say so.
func assessJoin(self *metaapi.Greeting, join []string, answers map[string]*metaapi.Greeting) peerOutlook {
	outlook := peerOutlook{waiting: fmt.Sprintf("for a leader among the nodes at %v", join)}
	foreign, other := 0, ""
	for _, addr := range slices.Sorted(maps.Keys(answers)) {
		switch peer := answers[addr]; {
		case peer.Cluster == "":
		case peer.Cluster == self.Cluster || self.Cluster == "" && slices.Contains(join, addr):
			outlook.confirmed = true
			outlook.leader = cmp.Or(outlook.leader, peer.Leader)
		case slices.Contains(join, addr):
			foreign++
			other = peer.Cluster
		}
	}
	if !outlook.confirmed && foreign > 0 && foreign == len(join) {
		outlook.err = fmt.Errorf("belongs to cluster %s, but the nodes to join are of cluster %s; give an empty directory",
			self.Cluster, other)
	}
	return outlook
}

var addressesFormat = versioned.Format{Name: "address list", Magic: [4]byte{'Q', 'A', 'D', 'R'}, Version: 1}

// An addressList remembers where the metastore's nodes last were. The metadata says so too, but only once there is a
// leader. To elect one after a restart the nodes must find each other, even those that their settings do not name.
type addressList struct {
	fs   disk.FS
	path string

	mu    sync.Mutex
	addrs []string
}

func openAddressList(fsys disk.FS, dir string) (*addressList, error) {
	path := filepath.Join(dir, "addresses")
	text, err := readHint(fsys, path, addressesFormat)
	return &addressList{fs: fsys, path: path, addrs: strings.Fields(string(text))}, err
}

// readHint reads a file that the node can do without. It returns nil if the file is missing or damaged.
func readHint(fsys disk.FS, path string, format versioned.Format) ([]byte, error) {
	data, err := disk.ReadFile(fsys, path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	payload, _ := format.Unwrap(data)
	return payload, nil
}

func (l *addressList) get() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.addrs
}

func (l *addressList) set(addrs []string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(addrs) == 0 || slices.Equal(addrs, l.addrs) {
		return nil
	}
	if err := disk.Replace(l.fs, l.path, addressesFormat.Wrap([]byte(strings.Join(addrs, "\n")))); err != nil {
		return err
	}
	l.addrs = addrs
	return nil
}
