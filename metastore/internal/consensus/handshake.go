package consensus

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/versioned"
)

// A Raft connection begins with rpcserver.DivertByte, two bytes of length and a sealed
// handshake. Its receiver answers with the welcome byte, or hangs up. Read as
// the start of a Thrift frame, that byte is impossible, so no other kind of
// node sends it.
const welcome = 0xF8

var handshakeFormat = versioned.Format{Name: "Raft handshake", Magic: [4]byte{'Q', 'R', 'F', 'T'}, Version: 1}

// offerHandshake opens a connection from the dialling side.
func offerHandshake(conn io.ReadWriter, h *metaapi.Handshake) error {
	payload, err := rpc.Marshal(h)
	if err != nil {
		return err
	}
	sealed := handshakeFormat.Wrap(payload)
	if len(sealed) > math.MaxUint16 {
		return fmt.Errorf("a handshake of %d bytes is too long", len(sealed))
	}
	if _, err := conn.Write(append(binary.BigEndian.AppendUint16([]byte{rpcserver.DivertByte}, uint16(len(sealed))), sealed...)); err != nil {
		return err
	}
	var answer [1]byte
	if _, err := io.ReadFull(conn, answer[:]); err != nil {
		return fmt.Errorf("the handshake was not accepted: %w", err)
	}
	if answer[0] != welcome {
		return errors.New("it is not a metastore node")
	}
	return nil
}

// readHandshake reads what follows rpcserver.DivertByte.
func readHandshake(conn io.Reader) (*metaapi.Handshake, error) {
	var size [2]byte
	if _, err := io.ReadFull(conn, size[:]); err != nil {
		return nil, err
	}
	sealed := make([]byte, binary.BigEndian.Uint16(size[:]))
	if _, err := io.ReadFull(conn, sealed); err != nil {
		return nil, err
	}
	payload, err := handshakeFormat.Unwrap(sealed)
	if err != nil {
		return nil, err
	}
	var h metaapi.Handshake
	return &h, rpc.Unmarshal(payload, &h)
}
