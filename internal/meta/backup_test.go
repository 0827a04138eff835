package meta

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/versioned"
)

func TestAStreamedBackupIsTheSameFileAndCanBeSummarized(t *testing.T) {
	const topics = pageWeight + 1
	for _, format := range []int32{1, 2} {
		changes := []*metaapi.Change{{Cluster: &metaapi.Cluster{ID: "c", Format: format}}}
		for id := range int64(topics) {
			changes = append(changes,
				&metaapi.Change{Topic: &metaapi.Topic{ID: id, Name: fmt.Sprint(id)}},
				&metaapi.Change{Partition: &metaapi.Partition{Topic: id}})
		}
		s := NewState()
		s.Merge(&metaapi.Update{Version: 7, Changes: changes})
		var data []byte
		for piece, err := range StreamBackup(s.Snapshot()) {
			testkit.Check(t, err)
			data = append(data, piece...)
		}
		if !bytes.Equal(data, testkit.Must(EncodeBackup(s.Snapshot()))(t)) {
			t.Errorf("format %d: the files differ", format)
		}
		if got := testkit.Must(SummarizeBackup(data))(t); *got != (BackupSummary{"c", 7, topics}) {
			t.Errorf("format %d: got %+v", format, got)
		}
		data[len(data)-10]++
		if _, err := SummarizeBackup(data); !errors.Is(err, versioned.ErrDamaged) {
			t.Errorf("format %d: with damage in the last page, got %v", format, err)
		}
	}
}
