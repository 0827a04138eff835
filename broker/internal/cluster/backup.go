package cluster

import (
	"context"
	"iter"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// maxBackups bounds the backups in progress, each of which keeps a version of the metadata from being freed.
	maxBackups = 4
	partBytes  = 2 << 20
)

// Backup encodes the mirror, which is a state that the metastore once had. So a backup can be taken even after the
// metastore has been lost. With inParts it returns only the first part, and NextBackupPart gives the others.
func (s *Service) Backup(ctx context.Context, inParts bool) (*brokerapi.Backup, error) {
	refreshed := catalog.New(s.Mirror).Refresh(ctx)
	var snapshot *meta.Snapshot
	s.Mirror.View(func(state *meta.State) { snapshot = state.Snapshot() })
	if snapshot.Version() == 0 {
		return nil, fault.NoMetastore()
	}
	// Waiting would take up the connection's slots for large replies, which the other backups need in order to end.
	if s.backups.Add(1) > maxBackups {
		s.backups.Add(-1)
		return nil, fault.New(fault.Unavailable, "the broker is already giving %d backups", maxBackups)
	}
	if inParts {
		first, continuation := s.parts.Begin(s.backupParts(snapshot, !refreshed))
		return first.reply(continuation)
	}
	defer s.backups.Add(-1)
	data, err := meta.EncodeBackup(snapshot)
	return &brokerapi.Backup{Data: data, OutOfTouch: !refreshed}, err
}

// NextBackupPart returns the part that a continuation stands for.
func (s *Service) NextBackupPart(continuation int64) (*brokerapi.Backup, error) {
	part, next, ok := s.parts.Next(continuation)
	if !ok {
		return nil, fault.New(fault.Unavailable, "the broker does not have that part of a backup; start again")
	}
	return part.reply(next)
}

// Close ends the backups in progress. No other call may be in progress.
func (s *Service) Close() { s.parts.Close() }

type backupPart struct {
	data       []byte
	outOfTouch bool
	err        error
}

func (p backupPart) reply(continuation int64) (*brokerapi.Backup, error) {
	return &brokerapi.Backup{Data: p.data, OutOfTouch: p.outOfTouch, Continuation: continuation}, p.err
}

// backupParts cuts a snapshot's file into parts. The backup is no longer counted once the sequence has ended.
func (s *Service) backupParts(snapshot *meta.Snapshot, outOfTouch bool) iter.Seq[backupPart] {
	return func(yield func(backupPart) bool) {
		defer s.backups.Add(-1)
		var unsent []byte
		for piece, err := range meta.StreamBackup(snapshot) {
			if err != nil {
				yield(backupPart{err: err})
				return
			}
			for unsent = append(unsent, piece...); len(unsent) > partBytes; unsent = unsent[partBytes:] {
				if !yield(backupPart{data: unsent[:partBytes], outOfTouch: outOfTouch}) {
					return
				}
			}
		}
		yield(backupPart{data: unsent, outOfTouch: outOfTouch})
	}
}
