package guarantees_test

import (
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/meta"
)

func TestBrokersReturnToTheOldMetastoreWhenARestoreIsGivenUp(t *testing.T) {
	f := start(t, config{Bookies: 4}, client.TopicSettings{})
	b, m, absent := f.Brokers[0], f.Metastores[0], f.Bookies[3]
	f.store(b, batch(0, 0, "a"))
	backup := f.backup()
	f.Kill(m, absent)
	sound := m.CopyDisk()
	f.restore(m, backup)
	f.Until("the broker follows the restore", func() bool {
		return must(meta.DecodeBackup(must(b.BrokerAPI().Backup(t.Context()))(t).Data))(t).Cluster().Restoring
	})

	m.Kill()
	m.Restore = ""
	m.PutBack(sound)
	f.StartAll()
	f.store(b, batch(0, 0, "b"))
	f.CreateTopic("later", client.TopicSettings{})
	f.AwaitHealthy()
	f.wantValues("a", "b")
}

func TestACopyFromWhenAMetastoreNodeWasAloneDoesNotElectItself(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	first := f.Metastores[0]
	old := first.CopyDisk()
	others := []*node{f.AddMetastore(first), f.AddMetastore(first)}
	f.storeInNewTopic()
	first.Stop()
	first.PutBack(old)
	first.Join = []string{others[0].Addr(), others[1].Addr()}
	first.Start().AwaitReady()
	f.AwaitHealthy()
	others[0].Kill()
	f.CreateTopic("later", client.TopicSettings{})
	f.wantValues("paid")
}
