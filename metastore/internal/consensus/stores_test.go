package consensus

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// deliver hands a leader's request to a node's Raft, and returns the response.
func deliver(t *testing.T, n *Node, request any, body []byte) any {
	t.Helper()
	must(t, n.allow(request))
	answered := make(chan raft.RPCResponse, 1)
	n.transport.allowed <- raft.RPC{Command: request, Reader: bytes.NewReader(body), RespChan: answered}
	answer := <-answered
	must(t, answer.Error)
	return answer.Response
}

// A node holds entries of term 2 that were never committed, and the leader of term 3 sends it a snapshot.
func TestALeadersSnapshotReplacesTheEntriesThatItContradicts(t *testing.T) {
	const covered = 8
	header := raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte("a"), Addr: []byte("a")}
	for name, length := range map[string]int{"as long as the snapshot": covered, "longer": covered + 3} {
		t.Run(name, func(t *testing.T) {
			cfg, _ := configOn(t, disktest.New(0))
			n, entries := open(t, cfg), groupLog(3, length)
			n.ComparePeers(nil)
			deliver(t, n, &raft.AppendEntriesRequest{RPCHeader: header, Term: 2, Entries: entries}, nil)

			state, err := machine.EncodeSnapshot(meta.NewState().Snapshot())
			must(t, err)
			deliver(t, n, &raft.InstallSnapshotRequest{
				RPCHeader: header, SnapshotVersion: 1, Term: 3, LastLogIndex: covered, LastLogTerm: 3,
				Configuration: entries[0].Data, ConfigurationIndex: 1, Size: int64(len(state)),
			}, state)
			next, err := machine.EncodeEntry(nil, node.Format)
			must(t, err)
			response := deliver(t, n, &raft.AppendEntriesRequest{
				RPCHeader: header, Term: 3, PrevLogEntry: covered, PrevLogTerm: 3,
				Entries: []*raft.Log{{Index: covered + 1, Term: 3, Data: next}},
			}, nil)
			if !response.(*raft.AppendEntriesResponse).Success {
				t.Error("the entry after the snapshot is refused, so the leader can only send the snapshot again")
			}
			wantNoEntryOfTerm2(t, n.log, covered)
		})
	}
}

// wantNoEntryOfTerm2 checks the entries that the node, as a leader, would send to a follower as committed.
func wantNoEntryOfTerm2(t *testing.T, log *logStore, covered uint64) {
	t.Helper()
	for index := range covered + 1 {
		var entry raft.Log
		if log.GetLog(index, &entry) == nil && entry.Term == 2 {
			t.Fatalf("entry %d was never committed, and is still in the log under the snapshot", index)
		}
	}
}

func TestAPowerCutDuringAnInstallLeavesNoContradictedEntry(t *testing.T) {
	entries := groupLog(3, 8)
	for step, finished := 1, false; !finished; step++ {
		d := disktest.New(uint64(step))
		cfg, _ := configOn(t, d)
		log, snapshots, err := openStores(cfg, func(time.Time) {})
		must(t, errors.Join(err, log.StoreLogs(entries)))
		d.Inject(disktest.Nth(step, disktest.ErrPowerCut))
		finished = snapshots.save(snapshotName(8), &metaapi.Snapshot{Index: 8, Term: 3}) == nil
		d.Inject(nil)
		d.CutPower()

		cfg, _ = configOn(t, d)
		if log = openLog(t, cfg); log.snapshot.index == 0 {
			wantEntries(t, log, entries)
		} else {
			wantNoEntryOfTerm2(t, log, 8)
		}
	}
}
