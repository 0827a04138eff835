package machine

import (
	"fmt"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/versioned"
)

// Thrift passes over fields that it does not know, so entries and snapshots are
// sealed with the cluster's format, and an older node stops rather than misread them.
var (
	entryFormat    = versioned.Format{Name: "Raft entry", Magic: [4]byte{'Q', 'C', 'M', 'D'}, Version: node.Format}
	snapshotFormat = versioned.Format{Name: "metadata snapshot", Magic: [4]byte{'Q', 'M', 'E', 'T'}, Version: node.Format}
)

// EncodeEntry makes a Raft entry of commands, for a cluster of the given format.
func EncodeEntry(commands []*metaapi.Command, format int32) ([]byte, error) {
	for _, c := range commands {
		if format < node.Format && meta.CommandFormat(c) > format {
			return nil, invalid("a command is not one that a cluster of format %d knows", format)
		}
	}
	return encode(entryFormat.At(format), &metaapi.Entry{Commands: commands})
}

// DecodeEntry returns an entry's commands. A node that cannot read an entry must
// stop, since to pass over it would leave its state different from the others'.
func DecodeEntry(data []byte) ([]*metaapi.Command, error) {
	var entry metaapi.Entry
	if err := decode(entryFormat, data, &entry); err != nil {
		return nil, err
	}
	for _, c := range entry.Commands {
		if !Known(c) {
			return nil, fmt.Errorf("%s %w: it has a command that this release does not know", entryFormat.Name, versioned.ErrNewer)
		}
	}
	return entry.Commands, nil
}

// EncodeSnapshot makes a snapshot of an exported state.
func EncodeSnapshot(export *metaapi.Update) ([]byte, error) {
	return encode(snapshotFormat.At(meta.FormatOf(export)), export)
}

// DecodeSnapshot returns what EncodeSnapshot was given.
func DecodeSnapshot(data []byte) (*metaapi.Update, error) {
	var export metaapi.Update
	if err := decode(snapshotFormat, data, &export); err != nil {
		return nil, err
	}
	for _, c := range export.Changes {
		if c.CountSetFieldsChange() != 1 {
			return nil, fmt.Errorf("%s %w: it has a record that this release does not know", snapshotFormat.Name, versioned.ErrNewer)
		}
	}
	return &export, nil
}

func encode(format versioned.Format, s thrift.TStruct) ([]byte, error) {
	payload, err := rpc.Marshal(s)
	if err != nil {
		return nil, err
	}
	return format.Wrap(payload), nil
}

func decode(format versioned.Format, data []byte, s thrift.TStruct) error {
	payload, err := format.Unwrap(data)
	if err != nil {
		return err
	}
	if err := rpc.Unmarshal(payload, s); err != nil {
		return fmt.Errorf("%s %w: %w", format.Name, versioned.ErrDamaged, err)
	}
	return nil
}
