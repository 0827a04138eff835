package control

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/consensus"
)

func invalid(format string, args ...any) error {
	return &metaapi.MetaError{Code: metaapi.Code_INVALID, Message: fmt.Sprintf(format, args...)}
}

// resolve finds the node that an operator means by an id, an address or a
// metastore node's name. Of several, it is the one that is live, or the one that is not.
func resolve(s *meta.State, name string, live bool) (*metaapi.Node, error) {
	if n := s.Node(name); n != nil {
		return n, nil
	}
	nodes := allNodes(s)
	matches := slices.DeleteFunc(slices.Clone(nodes), func(n *metaapi.Node) bool {
		return name == "" || n.Address != name && n.Name != name
	})
	if likely := slices.DeleteFunc(slices.Clone(matches), func(n *metaapi.Node) bool { return n.Live != live }); len(likely) > 0 {
		matches = likely
	}
	switch len(matches) {
	case 0:
		return nil, invalid("no node has the address, id or name %q; the cluster has %s", name, list(nodes, title))
	case 1:
		return matches[0], nil
	}
	return nil, invalid("%q could mean any of %d nodes, so give an id: %s", name, len(matches),
		list(matches, func(n *metaapi.Node) string { return fmt.Sprintf("%s (%s)", n.ID, title(n)) }))
}

func list(nodes []*metaapi.Node, word func(*metaapi.Node) string) string {
	const most = 12
	var words []string
	for _, n := range nodes[:min(len(nodes), most)] {
		words = append(words, word(n))
	}
	if len(nodes) > most {
		words = append(words, fmt.Sprintf("and %d more", len(nodes)-most))
	}
	return strings.Join(words, ", ")
}

// title names a node in a sentence.
func title(n *metaapi.Node) string {
	if n.Role == metaapi.Role_METASTORE {
		return fmt.Sprintf("metastore node %s at %s", n.Name, n.Address)
	}
	return strings.ToLower(n.Role.String()) + " " + n.Address
}

func isMember(members []consensus.Member, id string) bool {
	return slices.ContainsFunc(members, func(m consensus.Member) bool { return m.ID == id })
}
