package e2e

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

// awaitCause waits until a server gives a cause both in its log and at /readyz.
func awaitCause(n *procs.Node, cause string) {
	n.Await("it says "+cause, func() bool {
		_, reason := n.Get("/readyz")
		return strings.Contains(reason, cause) && strings.Contains(n.Stderr(), cause)
	})
}

func TestNodeWithoutTLSIsToldTheFlag(t *testing.T) {
	t.Parallel()
	store := quire.NewCluster(t, 1, 0, 0).Secure().Metastore[0]
	store.Start()
	store.AwaitReady()
	nodes := []*procs.Node{quire.NewNode(t, "bookie", "--metastore", store.Addr), quire.NewNode(t, "broker", "--metastore", store.Addr)}
	for _, n := range nodes {
		n.Start()
	}
	for _, n := range nodes {
		awaitCause(n, "needs TLS: start every node with --tls-dir")
	}
}
