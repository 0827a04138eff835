package e2e

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/testcluster/secrets"
)

func TestMetastoreNodeWithoutTLSGivesTheCauseAndPassesItOn(t *testing.T) {
	t.Parallel()
	nodes := quire.NewCluster(t, 3, 0, 0).Metastore
	secure, plain := nodes[0], nodes[1]
	secure.Args = append(secure.Args, "--tls-dir", secrets.New(t).NodeDir())
	secure.Start()
	plain.Start()
	awaitCause(plain, "needs TLS")
	secure.Await("it blames its peer", func() bool { return strings.Contains(secure.Stderr(), "does not speak TLS") })

	broker := quire.NewNode(t, "broker", "--metastore", plain.Addr)
	broker.Start()
	awaitCause(broker, "knows of no leader: "+secure.Addr+": the port needs TLS")
}

func TestMetastoreNodeWithAnotherClustersTLSGivesTheCause(t *testing.T) {
	t.Parallel()
	nodes := quire.NewCluster(t, 3, 0, 0).Secure().Metastore
	nodes[1].Args = append(nodes[1].Args, "--tls-dir", secrets.New(t).NodeDir())
	for _, n := range nodes[:2] {
		n.Start()
	}
	awaitCause(nodes[0], "certificate is not trusted")
}
