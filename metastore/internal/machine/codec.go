package machine

import (
	"fmt"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/seal"
)

// Thrift passes over fields that it does not know, so a release that adds a
// field with a meaning must raise these versions when it first writes one.
var (
	entryFormat    = seal.Format{Name: "Raft entry", Magic: [4]byte{'Q', 'C', 'M', 'D'}, Version: 1}
	snapshotFormat = seal.Format{Name: "metadata snapshot", Magic: [4]byte{'Q', 'M', 'E', 'T'}, Version: 1}
)

// EncodeEntry makes a Raft entry of commands.
func EncodeEntry(commands []*metaapi.Command) ([]byte, error) {
	return encode(entryFormat, &metaapi.Entry{Commands: commands})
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
			return nil, fmt.Errorf("%s %w: it has a command that this release does not know", entryFormat.Name, seal.ErrNewer)
		}
	}
	return entry.Commands, nil
}

// EncodeSnapshot makes a snapshot of an exported state.
func EncodeSnapshot(export *metaapi.Update) ([]byte, error) { return encode(snapshotFormat, export) }

// DecodeSnapshot returns what EncodeSnapshot was given.
func DecodeSnapshot(data []byte) (*metaapi.Update, error) {
	var export metaapi.Update
	if err := decode(snapshotFormat, data, &export); err != nil {
		return nil, err
	}
	for _, c := range export.Changes {
		if c.CountSetFieldsChange() != 1 {
			return nil, fmt.Errorf("%s %w: it has a record that this release does not know", snapshotFormat.Name, seal.ErrNewer)
		}
	}
	return &export, nil
}

func encode(format seal.Format, s thrift.TStruct) ([]byte, error) {
	payload, err := rpc.Marshal(s)
	if err != nil {
		return nil, err
	}
	return format.Seal(payload), nil
}

func decode(format seal.Format, data []byte, s thrift.TStruct) error {
	payload, err := format.Open(data)
	if err != nil {
		return err
	}
	if err := rpc.Unmarshal(payload, s); err != nil {
		return fmt.Errorf("%s %w: %w", format.Name, seal.ErrDamaged, err)
	}
	return nil
}
