package meta

import (
	"fmt"
	"iter"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/versioned"
)

// StreamBackup yields what EncodeBackup returns, in pieces. It encodes each page only when that is asked for.
func StreamBackup(s *Snapshot) iter.Seq2[[]byte, error] {
	return backupFormat.At(s.Format()).WrapEach(func(yield func([]byte, error) bool) {
		for page := range s.Pages() {
			if !yield(rpc.Marshal(page)) {
				return
			}
		}
	})
}

// A BackupSummary says what a backup file is of.
type BackupSummary struct {
	Cluster string
	Version int64
	Topics  int
}

// SummarizeBackup checks the format and the checksum of a whole backup file, but decodes only the pages up to its first
// partition. The cluster's record and the topics come before that.
func SummarizeBackup(data []byte) (*BackupSummary, error) {
	rest, err := backupFormat.Unwrap(data)
	if err != nil {
		return nil, err
	}
	summary := new(BackupSummary)
	for page := (metaapi.Update{More: true}); page.More; {
		page = metaapi.Update{}
		if rest, err = rpc.UnmarshalFirst(rest, &page); err != nil {
			return nil, fmt.Errorf("%s %w: %w", backupFormat.Name, versioned.ErrDamaged, err)
		}
		summary.Version = page.Version
		for _, c := range page.Changes {
			switch {
			case c.Cluster != nil:
				summary.Cluster = c.Cluster.ID
			case c.Topic != nil:
				summary.Topics++
			case c.Partition != nil:
				return summary, nil
			}
		}
	}
	return summary, nil
}
