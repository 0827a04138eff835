package node

import (
	"crypto/rand"
	"encoding/hex"
	"runtime/debug"
)

// Format is the newest level of stored and replicated formats that this build
// understands. Nodes report it, so that a later level is used only once every
// node has it.
const Format = 2

// version is set by the linker.
var version string

// Version names this build.
func Version() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

// NewID returns a random id for a node or a cluster.
func NewID() string {
	var id [8]byte
	_, _ = rand.Read(id[:]) // It never fails.
	return hex.EncodeToString(id[:])
}
