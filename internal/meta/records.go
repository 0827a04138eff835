package meta

import "github.com/quire-mq/quire/internal/gen/metaapi"

// TakesWrites reports whether a bookie may be put in a new write set.
func TakesWrites(n *metaapi.Node) bool {
	return n.Live && !n.Leaving && !n.Draining && n.ReadOnly == ""
}
