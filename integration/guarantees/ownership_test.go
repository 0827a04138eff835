package guarantees_test

import (
	"errors"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestPartitionsLeaveABrokerThatFails(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(fixture, *node){
		"stopped":                 func(_ fixture, n *node) { n.Stop() },
		"killed":                  func(_ fixture, n *node) { n.Kill() },
		"frozen":                  func(f fixture, n *node) { f.Freeze(n) },
		"cut from the metastore":  func(f fixture, n *node) { f.Cut(n, f.Metastores...) },
		"cut from all but client": func(f fixture, n *node) { f.Cut(n, f.Nodes()...) },
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Brokers: 2, Broker: smallLedgers, ShortTimeouts: true}, client.TopicSettings{Partitions: 4})
			load := f.StartLoad(f.topic)
			old := f.owner()
			fail(f, old)
			f.owner(old)
			load.AwaitProgress()
			f.Net.Heal()
			load.AwaitProgress()
			load.Verify()
		})
	}
}

// Other tests shorten the timeouts, so this one pins them as production has them.
func TestByDefaultASilentBrokerIsLiveForThreeSeconds(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	began := time.Now()
	silent := f.AddBroker()
	id := silent.Record().ID
	f.Freeze(silent)
	f.Until("the broker is found dead", func() bool {
		n := f.State().Node(id)
		return n == nil || !n.Live
	})
	if took := time.Since(began); took < 3*time.Second {
		t.Errorf("it was found dead within %v", took)
	}
	f.Net.Heal()
}

func TestDeposedOwnersClientsFindTheNewOne(t *testing.T) {
	f := start(t, config{Brokers: 2, ShortTimeouts: true}, client.TopicSettings{})
	old := f.owner()
	next := f.otherBroker(old)
	f.store(old, batch(0, 0, "a"))
	reader := testkit.Must(f.Client(old).NewReader(t.Context(), client.ReaderConfig{Topics: []string{"orders"}}))(t)
	testkit.Must(reader.Next(t.Context()))(t)
	stale := f.Chain(f.topic, 0)[0]

	f.Cut(old, f.Metastores...)
	f.owner(old)
	f.store(next, batch(0, 0, "b"))
	if m := testkit.Must(reader.Next(t.Context()))(t); string(m.Value) != "b" {
		t.Fatalf("the reader got %q", m.Value)
	}
	// With no write to be refused, only its probe of the ledger can tell it.
	f.Await("the old owner stops answering long polls", func() error {
		if results := testkit.Must(old.BrokerAPI().Fetch(t.Context(), f.fetchRequest(1, 100)))(t).Results; len(results) > 0 {
			wantCode(t, results[0].Error, brokerapi.ErrorCode_NOT_OWNER, "")
			return nil
		}
		return errors.New("it says that there is nothing new")
	})
	trim := &metaapi.Trim{Claim: &metaapi.Claim{Topic: f.topic.ID, Epoch: stale.ID - 1}, Ledgers: []int64{stale.ID}}
	if refusal := f.Propose(&metaapi.Command{Trim: trim}).Refusal; refusal == nil || refusal.Code != metaapi.Code_STALE_EPOCH {
		t.Fatalf("a trim at the old epoch got %v", refusal)
	}
	f.Net.Heal()
}

func TestBrokersServeOldAndNewClientsWithoutTheMetastore(t *testing.T) {
	f := start(t, config{Metastores: 3, Brokers: 2, Broker: smallLedgers, ShortTimeouts: true}, client.TopicSettings{Partitions: 4})
	quiet := f.CreateTopic("quiet", client.TopicSettings{})
	f.Owner(quiet, 0)
	load := f.StartLoad(f.topic)
	epochs := f.epochs()
	for _, n := range f.Metastores {
		n.Kill()
	}
	for _, b := range f.Brokers {
		f.Until(b.Name+" knows that it is disconnected", func() bool {
			return testkit.Must(b.BrokerAPI().Route(t.Context(), "orders", f.topic.ID))(t).OutOfTouch
		})
	}
	load.AwaitProgress()
	producer := testkit.Must(f.Client().NewProducer(t.Context(), "quiet", client.ProducerConfig{}))(t)
	testkit.Must(producer.Send(t.Context(), client.Message{Value: []byte("new")}))(t)
	if got := f.ReadAll(quiet); len(got) != 1 {
		t.Fatalf("a new reader got %v", got)
	}
	_, err := f.Brokers[0].BrokerAPI().CreateTopic(t.Context(), &brokerapi.CreateTopicRequest{Name: "other"})
	wantCode(t, err, brokerapi.ErrorCode_UNAVAILABLE, "metastore")

	f.StartAll()
	rolls := f.owner().Metric("quire_broker_rolls_total")
	f.Until("the rolls that were due are made", func() bool { return f.owner().Metric("quire_broker_rolls_total") > rolls+8 })
	f.AwaitHealthy()
	load.Verify()
	for key, epoch := range f.epochs() {
		if epochs[key] != epoch {
			t.Errorf("partition %v moved when the metastore came back", key)
		}
	}
}

func (f fixture) epochs() map[[2]int64]int64 {
	epochs := make(map[[2]int64]int64)
	for p := range f.State().Partitions() {
		epochs[[2]int64{p.Topic, int64(p.ID)}] = p.Epoch
	}
	return epochs
}

func TestRollsGoOnThroughMetastoreFailovers(t *testing.T) {
	f := start(t, config{Metastores: 3, Broker: smallLedgers}, client.TopicSettings{Partitions: 2})
	load := f.StartLoad(f.topic)
	for range 3 {
		f.Leader().Kill()
		length := len(f.Chain(f.topic, 0))
		f.Until("the partition rolls again", func() bool { return len(f.Chain(f.topic, 0)) > length+1 })
		f.StartAll()
	}
	load.Verify()
}

func TestDescribingATopicLeavesItsWriterAlone(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	load := f.StartLoad(f.topic)
	owner, ledger := f.owner(), f.Chain(f.topic, 0)[0]
	for range 20 {
		p := testkit.Must(f.otherBroker(owner).BrokerAPI().DescribeTopic(t.Context(), "orders"))(t).Partitions[0]
		if p.Owner != owner.Addr() || len(p.Bookies) != 3 || p.EndOffset == 0 || p.Error != nil {
			t.Fatalf("got %v", p)
		}
	}
	load.Verify()
	if chain := f.Chain(f.topic, 0); len(chain) != 1 || !chain[0].Equals(ledger) {
		t.Fatalf("the chain became %v", chain)
	}
}
