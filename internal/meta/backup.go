package meta

import (
	"fmt"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/seal"
)

var backupFormat = seal.Format{Name: "backup", Magic: [4]byte{'Q', 'B', 'A', 'K'}, Version: node.Format}

// EncodeBackup returns the contents of a backup file, given a State's export.
func EncodeBackup(export *metaapi.Update) ([]byte, error) {
	payload, err := rpc.Marshal(export)
	return backupFormat.At(FormatOf(export)).Seal(payload), err
}

// DecodeBackup returns the state in a backup file.
func DecodeBackup(data []byte) (*State, error) {
	payload, err := backupFormat.Open(data)
	if err != nil {
		return nil, err
	}
	var export metaapi.Update
	if err := rpc.Unmarshal(payload, &export); err != nil {
		return nil, fmt.Errorf("backup %w: %w", seal.ErrDamaged, err)
	}
	state := NewState()
	state.Merge(&export)
	return state, nil
}
