package metastore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/versioned"
	"github.com/quire-mq/quire/metastore/internal/control"
)

// sendHeartbeats tells the leader that this node is alive and how far it has got, as every other node does. That is
// also how a node that is not a member of the Raft group asks to be added.
func (s *Server) sendHeartbeats(ctx context.Context) {
	var retry backoff.Backoff
	var counter meta.HeartbeatCounter
	for {
		if err := s.adoptCluster(); err != nil && !disk.IsExhausted(err) {
			s.fail(err)
			return
		}
		response := s.heartbeat(ctx, counter.Next())
		s.response.Store(response)
		if response != nil {
			s.raft.NoteProgress(response.Progress...)
			if err := s.discovery.addresses.set(response.Metastore); err != nil {
				s.cfg.Logger.Debug("cannot save the metastore's addresses", "error", err)
			}
		}
		if err := s.clock.save(); err != nil {
			s.cfg.Logger.Debug("cannot save the time", "error", err)
		}
		pause := backoff.UntilTick(meta.HeartbeatInterval)
		if response == nil || response.Behind {
			pause = retry.Next()
		} else {
			retry = backoff.Backoff{}
		}
		if !backoff.Sleep(ctx, pause) {
			return
		}
	}
}

// heartbeat sends one heartbeat, and returns nil if it is not answered.
func (s *Server) heartbeat(ctx context.Context, count *metaapi.HeartbeatCount) *metaapi.HeartbeatResponse {
	self := s.directory.Self()
	applied, _ := s.raft.Version()
	beat := &metaapi.Heartbeat{Applied: applied, Count: count, Node: &metaapi.Node{
		ID: self.ID, Role: metaapi.Role_METASTORE, Name: self.Name, Address: self.Address,
		Version: node.Version(), Format: node.Format,
	}}
	beat.Clock = s.clock.read()
	beat.Progress = s.raft.DiskProgress()[0]
	call, cancel := context.WithTimeout(ctx, s.callTimeout())
	defer cancel()

	var response *metaapi.HeartbeatResponse
	var err error
	addr := s.leaderAddr()
	if referral := s.discovery.referral.Load(); referral == nil {
		// Until it has greeted its peers, this process may be running on a copy of another's directory.
		addr = ""
	} else if addr == "" {
		addr = *referral
	}
	if c := s.controller.Load(); c != nil {
		response, err = c.Heartbeat(call, ctx, beat)
	} else if addr != "" && addr != s.addr {
		response, err = metaapi.NewMetastoreClient(s.pool.Conn(addr)).Heartbeat(call, self.Cluster, beat)
	}
	if refusal, ok := errors.AsType[*metaapi.MetaError](err); ok && refusal.Code == metaapi.Code_REJECTED {
		s.fail(fmt.Errorf("the metastore rejects this node: %s", refusal.Message))
	}
	if err != nil {
		s.cfg.Logger.Debug("the leader did not take a heartbeat", "leader", addr, "error", err)
		return nil
	}
	if s.dir.Identity.Cluster == "" && response != nil {
		// A node is not ready until its directory says which cluster it is of.
		response.Behind = true
	}
	return response
}

// callTimeout bounds a heartbeat or a greeting.
func (s *Server) callTimeout() time.Duration {
	return s.cfg.Env.Speedup.ShortenInTests(1500*time.Millisecond) + s.raft.Slack()
}

// leaderAddr returns where the leader is, or "" if Raft knows of none.
func (s *Server) leaderAddr() string {
	id := s.raft.Leader()
	if id == s.id {
		return s.addr
	}
	if addrs := s.directory.Locate(id, s.raft.Record(id)); id != "" && len(addrs) > 0 {
		return addrs[0]
	}
	return ""
}

// raftGroupID names a cluster as its metastore nodes know it. A restore makes a new Raft group, whose log must never
// meet that of the old one.
func raftGroupID(cluster *metaapi.Cluster) string {
	if cluster.RestoreID == "" {
		return cluster.ID
	}
	return cluster.ID + "/" + cluster.RestoreID
}

// adoptCluster saves the cluster's id in the node's identity, once the log has brought it.
func (s *Server) adoptCluster() error {
	var cluster string
	s.raft.Read(func(state *meta.State) { cluster = raftGroupID(state.Cluster()) })
	identity := s.dir.Identity
	switch {
	case cluster == "" || cluster == identity.Cluster:
		return nil
	case identity.Cluster != "":
		return fmt.Errorf("belongs to cluster %s, but holds the log of cluster %s", identity.Cluster, cluster)
	}
	identity.Cluster = cluster
	s.directory.SetCluster(cluster)
	return s.dir.Save(identity)
}

const (
	// clockSaveInterval is how often the time is saved, and so the most that a restart adds to the next jump.
	clockSaveInterval = 10 * time.Minute
	// smallestJump is the least by which a clock counts as having jumped.
	smallestJump = control.ClockTolerance
	// maxJumps bounds the jumps that are kept apart.
	maxJumps = 32
)

var clockFormat = versioned.Format{Name: "clock log", Magic: [4]byte{'Q', 'C', 'L', 'K'}, Version: 2}

// A clockLog records when the wall clock has gone forward by more than this node has seen pass, across restarts too. A
// cluster on one machine cannot tell a week's downtime from a clock that is a week ahead, so it lets neither make
// messages older. Only the goroutine that sends heartbeats uses it.
type clockLog struct {
	env  node.Env
	path string

	record clockRecord
	// readAt and savedAt are when, by the monotonic clock, the record was last brought up to date and last saved.
	readAt, savedAt time.Time
}

type clockRecord struct {
	// Millis is the wall clock's latest reading.
	Millis int64 `json:"millis"`
	// Jumps is in order. Its elements are never modified, since heartbeats share them.
	Jumps []*metaapi.ClockJump `json:"jumps,omitempty"`
}

// openClockLog begins a new log in place of one that is missing or damaged.
func openClockLog(env node.Env, dir string) (*clockLog, error) {
	l := &clockLog{env: env, path: filepath.Join(dir, "clock"), readAt: time.Now()}
	data, err := readHint(env.FS, l.path, clockFormat)
	if json.Unmarshal(data, &l.record) != nil {
		l.record = clockRecord{Millis: env.ReadClock().WallMillis}
	}
	return l, err
}

// read returns the wall clock's reading, with its jumps.
func (l *clockLog) read() *metaapi.ClockReading {
	reading, now := l.env.ReadClock(), time.Now()
	size := reading.WallMillis - l.record.Millis - now.Sub(l.readAt).Milliseconds()
	l.record.Millis, l.readAt = reading.WallMillis, now
	if max(size, -size) >= smallestJump.Milliseconds() {
		l.record.Jumps = withJump(l.record.Jumps, reading.WallMillis, size)
		l.savedAt = time.Time{}
	}
	reading.Jumps = l.record.Jumps
	return reading
}

// withJump returns the jumps that stand once the clock has moved by size, to a reading.
func withJump(jumps []*metaapi.ClockJump, reading, size int64) []*metaapi.ClockJump {
	jumps = slices.Clone(jumps)
	// A clock that goes back undoes the jumps that had taken it past the new reading, or some of them.
	for len(jumps) > 0 && size < 0 && jumps[len(jumps)-1].ToMillis > reading {
		size += jumps[len(jumps)-1].SizeMillis
		jumps = jumps[:len(jumps)-1]
	}
	if size >= smallestJump.Milliseconds() {
		jumps = append(jumps, &metaapi.ClockJump{ToMillis: reading, SizeMillis: size})
	}
	if len(jumps) > maxJumps {
		// To count a jump as later than it was can only keep messages longer.
		jumps[1] = &metaapi.ClockJump{ToMillis: jumps[1].ToMillis, SizeMillis: jumps[0].SizeMillis + jumps[1].SizeMillis}
		jumps = jumps[1:]
	}
	return jumps
}

// save makes the log durable, if that is due. If it fails, the next start finds a larger jump, which is safe.
func (l *clockLog) save() error {
	if time.Since(l.savedAt) < clockSaveInterval {
		return nil
	}
	l.savedAt = time.Now()
	data, err := json.Marshal(l.record)
	if err != nil {
		return err
	}
	return disk.Replace(l.env.FS, l.path, clockFormat.Wrap(data))
}
