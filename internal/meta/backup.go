package meta

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/versioned"
)

var backupFormat = versioned.Format{Name: "backup", Magic: [4]byte{'Q', 'B', 'A', 'K'}, Version: node.Format}

// EncodeBackup returns the contents of a backup file, given a State's export.
func EncodeBackup(export *metaapi.Update) ([]byte, error) {
	payload, err := rpc.Marshal(export)
	return backupFormat.At(FormatOf(export)).Wrap(payload), err
}

// DecodeBackup returns the state in a backup file.
func DecodeBackup(data []byte) (*State, error) {
	// An operator picks the file, so the wrong one is likelier than damage.
	switch {
	case len(data) == 0:
		return nil, errors.New("it is empty")
	case !bytes.HasPrefix(data, backupFormat.Magic[:]):
		return nil, errors.New("it does not begin as a Quire backup does; if it is compressed, unpack it first")
	}
	payload, err := backupFormat.Unwrap(data)
	if err != nil {
		return nil, err
	}
	var export metaapi.Update
	if err := rpc.Unmarshal(payload, &export); err != nil {
		return nil, fmt.Errorf("backup %w: %w", versioned.ErrDamaged, err)
	}
	state := NewState()
	state.Merge(&export)
	return state, nil
}
