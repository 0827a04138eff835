package kafka_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestPipelinedRequestsTakeEffectAndAreAnsweredInOrder(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	const writes = 200
	for i := range writes {
		r := produceRequest("orders", 0, batch(fmt.Sprint(i)))
		r.Acks = int16(i%3 - 1)
		f.conn.Send(r)
		if i%50 == 0 {
			// This one is refused at once, and must still wait for its turn.
			f.conn.Send(produceRequest("no such name", 0, nil))
		}
	}
	for i := range writes {
		response := &kmsg.ProduceResponse{Version: 9}
		if i%3 != 1 {
			testkit.Check(t, f.conn.Receive(response))
			f.want("the offset", response.Topics[0].Partitions[0].BaseOffset, i)
		}
		if i%50 == 0 {
			testkit.Check(t, f.conn.Receive(response))
			f.want("the code", response.Topics[0].Partitions[0].ErrorCode, unknownTopic)
		}
	}
}

func TestEveryVersionOfFetchGivesWhatQuiresProducerWroteInEachCodec(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	for i, codec := range []client.Compression{client.CompressionGzip, client.CompressionLZ4, client.CompressionZstd} {
		p := testkit.Must(f.Client().NewProducer(t.Context(), "orders", client.ProducerConfig{Compression: codec}))(t)
		testkit.Must(p.Send(t.Context(), client.Message{Value: []byte(strings.Repeat(fmt.Sprint(i), 1000))}))(t)
		testkit.Check(t, p.Close(t.Context()))
	}
	f.want("what Quire's reader finds", len(f.ReadAll(f.topic)), 3)
	for version := int16(5); version <= 13; version++ {
		r := fetchRequest(1)
		r.Version, r.Topics[0].TopicID = version, metadata(f.conn, "orders").Topics[0].TopicID
		f.want(fmt.Sprint("version ", version), f.fetch(f.conn, r), "[0 0-3 [1:1 2:2]]")
	}
	stale := fetchRequest(0)
	stale.Version, stale.Topics[0].TopicID = 13, metadata(f.conn, "orders").Topics[0].TopicID
	testkit.Check(t, f.Client().DeleteTopic(t.Context(), "orders"))
	f.CreateTopic("orders", client.TopicSettings{Replicas: 1})
	f.want("a deleted topic's id", f.fetch(f.conn, stale), fmt.Sprintf("[%d -1--1 []]", unknownTopicID))
}

func TestAFetchKeepsToItsLimitsAndGivesEveryPartitionsEnd(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Partitions: 3})
	for partition := range int32(2) {
		for _, size := range []int{100, 100, 5000, 100} {
			testcluster.Ask[*kmsg.ProduceResponse](f.conn, produceRequest("orders", partition, batch(strings.Repeat("v", size))))
		}
	}
	r := fetchRequest(0, 2, 0)
	for i := range r.Topics[0].Partitions {
		r.Topics[0].Partitions[i].PartitionMaxBytes = 1000
	}
	f.want("within each partition's limit", f.fetch(f.conn, r), "[0 0-4 [0:v 1:v] 0 0-4 [2:v] 0 0-0 []]")
	r.MaxBytes = 1
	f.want("within the response's limit", f.fetch(f.conn, r), "[0 0-4 [0:v] 0 0-4 [] 0 0-0 []]")
	f.want("past the end", f.fetch(f.conn, fetchRequest(5, -1)), "[1 0-4 [] 1 -1--1 []]")

	waiting := fetchRequest(4)
	waiting.MinBytes, waiting.MaxWaitMillis = 3000, 30_000
	reader := f.owner.DialKafka()
	reader.Send(waiting)
	f.store(batch("a"))
	f.store(batch(strings.Repeat("b", 50_000)))
	response := waiting.ResponseKind().(*kmsg.FetchResponse)
	if testkit.Check(t, reader.Receive(response)); len(response.Topics[0].Partitions[0].RecordBatches) < 3000 {
		t.Error("a fetch was answered with less than it waited for")
	}
}

func TestAGapIsCrossedAndIsNeverTheEnd(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.store(batch("a"))
	first, second := f.Bookies[0], f.AddBookie()
	first.Kill()
	f.store(batch("x", "y"))
	f.owner.Kill()
	second.Kill()
	first.Start().AwaitReady()
	f.conn = f.owner.Start().AwaitReady().DialKafka()
	f.Await("the second bookie is forgotten", func() error {
		dead, err := f.Client().PreviewForget(t.Context(), second.Addr())
		if err != nil {
			return err
		}
		return f.Client().Forget(t.Context(), dead)
	})
	f.Until("the partition is taken over", func() bool { return f.fetch(f.conn, fetchRequest(0))[0] == "0 0-1 [0:a]" })
	f.want("at the gap", f.fetch(f.conn, fetchRequest(1)), "[0 0-1 []]")
	f.want("the latest offset", f.listOffset(-1)[0], 1)

	after := f.store(batch("b"))
	f.want("after the gap", f.fetch(f.conn, fetchRequest(1)), fmt.Sprintf("[0 0-%d [%d:b]]", after+1, after))
	f.want("crossings", f.owner.Metric("quire_broker_kafka_gaps_total"), 1)
}

func TestListOffsetsFindsTheFirstMessageOfATimestampWhateverTheirOrder(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: 2000}}, client.TopicSettings{})
	rng := rand.New(rand.NewPCG(1, 1))
	var stamps []int64
	for i := range int64(60) {
		records := make([]record.Record, 1+rng.IntN(3))
		for j := range records {
			records[j].Timestamp = 10*i + rng.Int64N(150)
			stamps = append(stamps, records[j].Timestamp)
		}
		f.store(batchOf(records...))
	}
	check := func() {
		for wanted := int64(0); wanted < 800; wanted += 13 {
			want := [2]int64{-1, -1}
			if i := slices.IndexFunc(stamps, func(s int64) bool { return s >= wanted }); i >= 0 {
				want = [2]int64{int64(i), stamps[i]}
			}
			f.want(fmt.Sprint("timestamp ", wanted), f.listOffset(wanted), want)
		}
	}
	check()
	f.owner.Kill()
	f.conn = f.owner.Start().AwaitReady().DialKafka()
	f.Owner(f.topic, 0)
	check()
}

// sequenced returns a batch of an idempotent producer.
func sequenced(producer int64, epoch int16, sequence int32, value string) record.Batch {
	b := batch(value)
	b.SetProducer(producer, sequence)
	binary.BigEndian.PutUint16(b[51:], uint16(epoch))
	binary.BigEndian.PutUint32(b[17:], crc32.Checksum(b[21:], crc32.MakeTable(crc32.Castagnoli)))
	return b
}

func TestAProducersEpochAndSequenceOutliveTheOwner(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	id := testcluster.Ask[*kmsg.InitProducerIDResponse](f.conn, &kmsg.InitProducerIDRequest{Version: 4}).ProducerID
	f.store(sequenced(id, 0, 0, "a"))
	f.store(sequenced(id, 1, 0, "b"))
	// The first move replays the batches, and the second reads them from a snapshot.
	for range 2 {
		f.owner = f.other()
		testkit.Check(t, f.Client().MovePartition(t.Context(), "orders", 0, f.owner.Addr()))
		f.conn = f.owner.DialKafka()
		f.want("a repeat's offset", f.store(sequenced(id, 1, 0, "b")), 1)
		f.want("the old epoch", produce(f.conn, sequenced(id, 0, 1, "c")).ErrorCode, oldEpoch)
		f.want("a skipped sequence", produce(f.conn, sequenced(id, 1, 2, "c")).ErrorCode, outOfOrder)
	}
}

func TestAWriteThatMayBeStoredTimesOutAndOneThatIsNotSaysSo(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	f.want("at another broker", produce(f.other().DialKafka(), batch("a")).ErrorCode, notLeader)
	legacy, damaged := batch("a"), batch("a")
	legacy[16], damaged[len(damaged)-2] = 1, 'b'
	f.want("an old format", produce(f.conn, legacy).ErrorCode, legacyFormat)
	f.want("a damaged batch", produce(f.conn, damaged).ErrorCode, invalidRecord)

	f.Cut(f.owner, f.Bookies[0])
	r := produceRequest("orders", 0, batch(strings.Repeat("a", 50_000)))
	f.conn.Send(r)
	f.AwaitHeld(f.owner, f.Bookies[0], 50_000)
	f.Cut(f.owner, f.Metastores[0])
	f.Net.Reset(f.owner.Host, f.Bookies[0].Host)
	response := r.ResponseKind().(*kmsg.ProduceResponse)
	testkit.Check(t, f.conn.Receive(response))
	f.want("a write in doubt", response.Topics[0].Partitions[0].ErrorCode, timedOut)
	f.Net.Heal()
}

func TestBrokersHaveSmallIDsAndThoseOfOneAddressAreOneBroker(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	before := metadata(f.conn, "orders")
	f.want("the ids", []int32{before.Brokers[0].NodeID, before.Brokers[1].NodeID}, "[1 2]")
	leader := before.Brokers[before.Topics[0].Partitions[0].Leader-1]
	f.want("the leader", fmt.Sprint(leader.Host, ":", leader.Port), f.owner.Addr())
	f.other().Kill()
	f.want("after a restart", metadata(f.other().Start().AwaitReady().DialKafka()).Brokers, before.Brokers)

	f.other().Stop()
	f.other().Configure = func(cfg *assembly.Config) { cfg.Broker.KafkaAdvertise = f.owner.Addr() }
	behind := f.other().Start().AwaitReady().DialKafka()
	f.want("with one address", metadata(behind).Brokers, []kmsg.MetadataResponseBroker{leader})
	f.want("a forwarded write", produce(behind, batch("a")).ErrorCode, 0)
	f.want("a forwarded read", f.fetch(behind, fetchRequest(0)), "[0 0-1 [0:a]]")
}

func TestABadRequestEndsOnlyItsOwnConnection(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	for _, bad := range []string{
		"\x00\x00\x00\x0e\x00\x03\x00\x01\x00\x00\x00\x01\x00\x00\x7f\xff\xff\xff", // A false length.
		"\x00\x00\x00\x0a\x00\x44\x00\x00\x00\x00\x00\x01\x00\x00",                 // KIP-848's heartbeat.
		"\x00\x00\x00\x01\x00", // No header.
		"\x7f\xff\xff\xff",     // A frame of 2 GiB.
	} {
		c := f.owner.DialKafka()
		metadata(c)
		testkit.Must(c.Write([]byte(bad)))(t)
		f.wantClosed(c)
	}
	f.conn.Send(&kmsg.ApiVersionsRequest{Version: 99})
	versions := new(kmsg.ApiVersionsResponse)
	if testkit.Check(t, f.conn.Receive(versions)); versions.ErrorCode != badVersion || len(versions.ApiKeys) == 0 {
		t.Errorf("a version from the future got %+v", versions)
	}
}

func TestATopicThatKafkaClientsUseShrinksOnlyByForce(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Partitions: 3})
	testkit.Must(f.Client().ResizeTopic(t.Context(), "orders", 2))(t)
	f.store(batch("a"))
	f.Until("the use is recorded", func() bool { return f.State().TopicNamed("orders").UsedByKafka })
	if _, err := f.Client().ResizeTopic(t.Context(), "orders", 1); !errors.Is(err, client.ErrInvalid) {
		t.Errorf("shrinking it gave %v", err)
	}
	testkit.Must(f.Client().ForceResizeTopic(t.Context(), "orders", 1))(t)
	f.want("its partitions", len(metadata(f.conn, "orders").Topics[0].Partitions), 1)
}

func TestExpiredMessagesAreOutOfRange(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Retention: time.Second})
	f.store(batch("a"))
	f.Until("it has expired", func() bool { return f.listOffset(-2)[0] == 1 })
	f.want("below the start", f.fetch(f.conn, fetchRequest(0)), fmt.Sprintf("[%d 1-1 []]", offsetOutOfRange))
}
