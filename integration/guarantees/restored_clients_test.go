package guarantees_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testkit"
)

// An undoneResize is a topic that was backed up with two partitions, and has four until it is restored.
type undoneResize struct {
	fixture
	backupFile string
}

func startUndoneResize(t *testing.T) undoneResize {
	t.Helper()
	f := start(t, config{}, client.TopicSettings{Partitions: 2})
	testkit.Must(f.Client().CreateQueue(t.Context(), "jobs", client.QueueSettings{Topic: f.topic.Name}))(t)
	f.AwaitHealthy()
	backup := f.backup()
	testkit.Must(f.Client().ResizeTopic(t.Context(), f.topic.Name, 4))(t)
	return undoneResize{f, backup}
}

func (f undoneResize) undo() {
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], f.backupFile)
	f.awaitEra(1)
}

func (f undoneResize) resizeTo(partitions int) {
	testkit.Must(f.Client().ResizeTopic(f.t.Context(), f.topic.Name, partitions))(f.t)
}

// sendKeys sends 16 keys, which reach every partition, and checks that they are routed among so many.
func (f undoneResize) sendKeys(p *client.Producer, partitions int32) {
	f.t.Helper()
	for n := range 16 {
		key := fmt.Append(nil, 15-n)
		receipt := testkit.Must(p.Send(f.t.Context(), client.Message{Key: key}))(f.t)
		if want := int(record.Partition(key, partitions)); receipt.Partition != want {
			f.t.Fatalf("key %s went to partition %d, not %d of %d", key, receipt.Partition, want, partitions)
		}
	}
}

func TestProducerFollowsARestoreToBeforeAResize(t *testing.T) {
	f := startUndoneResize(t)
	p := testkit.Must(f.Client().NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{}))(t)
	f.sendKeys(p, 4)
	f.undo()
	_, err := p.SendTo(t.Context(), 3, client.Message{})
	wantIs(t, err, client.ErrNotStored, client.ErrInvalid)
	f.sendKeys(p, 2)
	f.resizeTo(8)
	f.sendKeys(p, 8)
}

func TestProducerThatSleptThroughARestoreAndAResizeRoutesByTheNewPartitions(t *testing.T) {
	f := startUndoneResize(t)
	p := testkit.Must(f.Client().NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{}))(t)
	f.sendKeys(p, 4)
	f.undo()
	f.resizeTo(8)
	f.sendKeys(p, 8)
	wantIs(t, p.Close(t.Context()), client.ErrLost)
}

func TestBatchInDoubtDuringARestoreToBeforeAResizeIsRoutedAgain(t *testing.T) {
	f := startUndoneResize(t)
	c, host, _ := f.IsolatedClient()
	p := testkit.Must(c.NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{}))(t)
	f.sendKeys(p, 4)
	owner := f.Brokers[0]
	f.Net.Cut(owner.Host, host)
	outcomes := make(chan error, 16)
	for n := range cap(outcomes) {
		m := client.Message{Key: fmt.Append(nil, n), Value: []byte("in doubt")}
		f.check(p.SendAsync(t.Context(), m, func(_ client.Receipt, err error) { outcomes <- err }))
	}
	f.undo()
	f.Net.Reset(owner.Host, host)
	f.Net.Heal()
	for range cap(outcomes) {
		f.check(<-outcomes)
	}
}

func TestMessageThatWasReadBeforeARestoreIsNotReportedAsNotStored(t *testing.T) {
	f := startUndoneResize(t)
	c, host, _ := f.IsolatedClient()
	p := testkit.Must(c.NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{}))(t)
	testkit.Must(p.SendTo(t.Context(), 3, client.Message{}))(t)
	owner, outcome := f.Brokers[0], make(chan error, 1)
	f.Net.Cut(owner.Host, host)
	done := func(_ client.Receipt, err error) { outcome <- err }
	f.check(p.SendToAsync(t.Context(), 3, client.Message{Value: []byte("read")}, done))
	f.Until("the message is read", func() bool { return len(f.ReadAll(f.topic)) == 2 })
	f.Net.Cut(host, owner.Host)

	f.undo()
	f.Net.Reset(owner.Host, host)
	f.Net.Heal()
	wantIs(t, <-outcome, client.ErrOutcomeUnknown)
}

// A producer that has yet to hear of the restore would take PRODUCER_EXPIRED to mean that nobody can
// say what became of its batch. In truth no ledger of that layout is served any more.
func TestBatchOfAnUndoneLayoutIsNotJudgedByWhatThePartitionHasForgotten(t *testing.T) {
	f := startUndoneResize(t)
	b := f.Brokers[0]
	producer := f.issueProducer(b)
	undone := testkit.Must(b.BrokerAPI().Route(t.Context(), f.topic.Name, 0))(t).Topic.Layout
	// The backup's ledger is empty. Once it is deleted, nothing says which producers wrote to it.
	f.owner()
	f.Until("the backup's ledger is deleted", func() bool {
		s := f.State()
		for _, bookie := range s.Nodes(metaapi.Role_BOOKIE) {
			for range s.Tombstones(bookie.ID) {
				return false
			}
		}
		return len(s.Chain(meta.PartitionKey{Topic: f.topic.ID})) == 1
	})
	f.undo()
	f.store(b, batch(0, 0, "the partition takes writes"))
	wantCode(t, f.produce(b, batch(producer, 0, "new")).Error, brokerapi.ErrorCode_PRODUCER_EXPIRED, "no longer")
	receipts := testkit.Must(b.BrokerAPI().Produce(t.Context(), &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{
		{Topic: f.topic.Name, Batch: batch(producer, 0, "in doubt"), Layout: undone, InDoubt: true},
	}}))(t)
	wantCode(t, receipts[0].Error, brokerapi.ErrorCode_UNAVAILABLE, "has yet to reach")
}

// A transcript is what several goroutines have been given.
type transcript struct {
	mu    sync.Mutex
	lines []string
}

func (tr *transcript) add(who string, what []byte) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.lines = append(tr.lines, fmt.Sprintf("%s: %s", who, what))
}

func (tr *transcript) has(text string) bool {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return slices.ContainsFunc(tr.lines, func(line string) bool { return strings.Contains(line, text) })
}

func TestReadersConsumersAndWorkersFollowARestoreToBeforeAResize(t *testing.T) {
	f := startUndoneResize(t)
	c, topics := f.Client(), []string{f.topic.Name}
	ctx, cancel := context.WithCancel(t.Context())
	var given transcript
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	run := func(who string, follow func() error) {
		running.Go(func() {
			if err := follow(); ctx.Err() == nil {
				t.Errorf("the %s ended: %v", who, err)
			}
		})
	}
	reader := testkit.Must(c.NewReader(ctx, client.ReaderConfig{Topics: topics}))(t)
	run("reader", func() error {
		for {
			m, err := reader.Next(ctx)
			if gap, ok := errors.AsType[*client.Gap](err); ok {
				m.Value = fmt.Append(nil, gap.Reason, " ", gap.Partition)
			} else if err != nil {
				return err
			}
			given.add("reader", m.Value)
		}
	})
	// The consumer and the worker each hold a message of partition 3 across the restore.
	restored := make(chan struct{})
	handle := func(who string, m client.Message) {
		given.add(who, m.Value)
		if string(m.Value) == "held" {
			select {
			case <-restored:
			case <-ctx.Done():
			}
		}
	}
	consumer := testkit.Must(c.NewConsumer(ctx, client.ConsumerConfig{
		Group: "billing", Topics: topics, OnGap: func(context.Context, *client.Gap) error { return nil },
	}))(t)
	run("consumer", func() error {
		return consumer.Run(ctx, func(_ context.Context, m client.Message) error {
			handle("consumer", m)
			return nil
		})
	})
	run("worker", func() error {
		return c.Work(ctx, "jobs", client.WorkerConfig{}, func(_ context.Context, job client.Job) error {
			handle("worker", job.Message)
			return nil
		})
	})
	deliver := func(partition int, value string) {
		t.Helper()
		p := testkit.Must(c.NewProducer(ctx, f.topic.Name, client.ProducerConfig{}))(t)
		testkit.Must(p.SendTo(ctx, partition, client.Message{Value: []byte(value)}))(t)
		for _, who := range []string{"reader", "consumer", "worker"} {
			f.Until("the "+who+" gets "+value, func() bool { return given.has(who+": "+value) || t.Failed() })
		}
	}

	deliver(3, "held")
	f.undo()
	close(restored)
	deliver(1, "after the restore")
	f.Until("the reader is told of partition 3", func() bool { return given.has("reader: restored 3") || t.Failed() })
	f.resizeTo(4)
	deliver(3, "after the second resize")
}

func TestPartitionThatARestoreUndidBeginsWithAGapWhenItIsAddedAgain(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	c, ctx, topics := f.Client(), t.Context(), []string{f.topic.Name}
	testkit.Must(c.SeekGroup(ctx, "billing", f.topic.Name, client.Earliest()))(t)
	undone := undoneResize{f, f.backup()}
	growAndSend := func(value string) {
		undone.resizeTo(2)
		p := testkit.Must(c.NewProducer(ctx, f.topic.Name, client.ProducerConfig{}))(t)
		testkit.Must(p.SendTo(ctx, 1, client.Message{Value: []byte(value)}))(t)
	}
	growAndSend("undone")
	undone.undo()
	growAndSend("after")

	reader := testkit.Must(c.NewReader(ctx, client.ReaderConfig{Topics: topics, Partitions: []int{1}}))(t)
	defer reader.Close()
	_, err := reader.Next(ctx)
	want := client.Gap{Topic: f.topic.Name, Partition: 1, Next: secondEra, Reason: client.GapRestored}
	if gap, ok := errors.AsType[*client.Gap](err); !ok || *gap != want {
		t.Errorf("a new reader got %v, want %v", err, &want)
	}

	consumer := testkit.Must(c.NewConsumer(ctx, client.ConsumerConfig{Group: "billing", Topics: topics}))(t)
	defer func() { f.check(consumer.Close()) }()
	told := false
	for _, err := range consumer.All(ctx) {
		gap, ok := errors.AsType[*client.Gap](err)
		if !ok {
			f.check(err)
			break
		}
		told = told || *gap == want
	}
	if !told {
		t.Error("the group got the new message, and no gap before it")
	}
}
