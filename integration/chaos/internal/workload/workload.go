// Package workload uses a cluster as applications would, through the public client
// and two of Kafka's, and records each operation. It judges nothing.
//
// Keyed producers write to a topic with the default settings, which a plain reader,
// two groups and three queues follow while members and workers come and go. Another producer
// pushes bulk through a topic that retains little, so that space is reclaimed all the time.
// One writes to a topic that retains a day, which a wrong clock must not empty.
// Three more write to topics that may lose messages: buffered, single-copy or both.
// One overwrites and deletes the keys of a compacted topic, which is also truncated and read from its start.
// franz-go and sarama each have a producer and a group, on a topic that Quire's client writes and reads too.
// Tellers move money between accounts in transactions, and two groups of copiers copy each transfer exactly once.
package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

const (
	// manualGroup marks messages by hand, and autoGroup has the defaults. Both ask now
	// and then for their commits to be confirmed.
	manualGroup, autoGroup = "manual", "auto"
	membersPerGroup        = 2
)

// Groups names the groups that read Topic.
func Groups() []string { return []string{manualGroup, autoGroup} }

// Config says where and how to run a workload.
type Config struct {
	// Client must have a Dial.
	Client client.Config
	Seed   uint64
	// Pace is about how long a member stays in its group, and a worker on its queue.
	Pace time.Duration
	// Patience bounds each wait for something that a healed cluster must do.
	Patience time.Duration
	// Slowdown, if it is over 1, divides the producers' rates.
	Slowdown int
}

// A Workload is a set of running clients.
type Workload struct {
	cfg   Config
	log   *history.Recorder
	admin *client.Client

	producers []*producer
	tellers   []*teller
	// readers has the plain reader of each topic.
	readers map[string]*plainReader
	// duringFaults ends with the faults. Members and workers then stay, so that they can finish.
	duringFaults context.Context
	endFaults    context.CancelFunc

	// lifetime ends at Close, and takes the Kafka producers' connections with it.
	lifetime   context.Context
	disconnect context.CancelFunc

	stopWriting, stopCopying, stopReading context.CancelFunc
	writing, copying, reading             sync.WaitGroup
	clients                               []*client.Client
}

// Start makes the topics and queues, and returns once every producer is under way. The clients
// run until Close.
func Start(ctx context.Context, cfg Config, log *history.Recorder) (*Workload, error) {
	w := &Workload{cfg: cfg, log: log, readers: make(map[string]*plainReader)}
	writing, stopWriting := context.WithCancel(ctx)
	reading, stopReading := context.WithCancel(ctx)
	copying, stopCopying := context.WithCancel(reading)
	w.stopWriting, w.stopCopying, w.stopReading = stopWriting, stopCopying, stopReading
	w.duringFaults, w.endFaults = context.WithCancel(reading)
	w.lifetime, w.disconnect = context.WithCancel(ctx)
	err := w.open(ctx)
	// A producer runs even after an error, since that is what closes it.
	for _, p := range w.producers {
		w.writing.Go(func() { p.run(writing) })
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	for _, f := range w.readers {
		w.reading.Go(func() { _ = f.run(reading) })
	}
	w.reading.Go(w.runCompactions)
	w.reading.Go(w.runScans)
	for _, group := range slices.Concat(Groups(), KafkaGroups()) {
		for slot := range membersPerGroup {
			random := w.random(fmt.Sprint(group, slot))
			w.reading.Go(func() { w.runMembers(reading, group, slot, random) })
		}
	}
	w.startTransactions(writing, copying, reading)
	for _, q := range Queues() {
		s := &script{queue: q.Name, seed: cfg.Seed, duringFaults: w.duringFaults}
		for slot := range workersPerQueue {
			random := w.random(fmt.Sprint(q.Name, slot))
			w.reading.Go(func() { w.runWorkers(reading, s, slot, random) })
		}
	}
	if err := w.awaitWrites(ctx, "every producer is under way"); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w *Workload) open(ctx context.Context) (err error) {
	if w.admin, err = w.connect(w.cfg.Patience); err != nil {
		return err
	}
	for _, topic := range Topics() {
		if _, err := w.admin.CreateTopic(ctx, topic.Name, topic.TopicSettings); err != nil {
			return err
		}
		f, err := w.newPlainReader(ctx, liveReader, client.ReaderConfig{Topics: []string{topic.Name}})
		if err != nil {
			return err
		}
		w.readers[topic.Name] = f
	}
	for _, q := range Queues() {
		if _, err := w.admin.CreateQueue(ctx, q.Name, q.QueueSettings); err != nil {
			return err
		}
	}
	for _, spec := range producerSpecs(w.cfg.Patience) {
		spec.interval *= time.Duration(max(w.cfg.Slowdown, 1))
		p, err := w.newProducer(ctx, spec)
		if err != nil {
			return err
		}
		w.producers = append(w.producers, p)
	}
	return nil
}

// connect returns a client that lasts until Close.
func (w *Workload) connect(timeout time.Duration) (*client.Client, error) {
	c, err := w.newClient(timeout)
	if err == nil {
		w.clients = append(w.clients, c)
	}
	return c, err
}

func (w *Workload) newClient(timeout time.Duration) (*client.Client, error) {
	cfg := w.cfg.Client
	cfg.Timeout = timeout
	return client.New(cfg)
}

func (w *Workload) random(actor string) *rand.Rand {
	return rand.New(rand.NewPCG(w.cfg.Seed, uint64(checksum([]byte(actor)))))
}

// awaitWrites waits until each producer has had a new message acknowledged, and each teller a new commit.
func (w *Workload) awaitWrites(ctx context.Context, what string) error {
	since := w.log.Now()
	return w.log.Await(ctx, w.cfg.Patience, what, func(context.Context) error {
		for _, p := range w.producers {
			if time.Duration(p.latestSuccess.Load()) <= since {
				return fmt.Errorf("%s has had no answer", p.name)
			}
		}
		for _, t := range w.tellers {
			if time.Duration(t.latestSuccess.Load()) <= since {
				return fmt.Errorf("%s has committed nothing", t.actor)
			}
		}
		return nil
	})
}

// Finish is called once the faults have ended. It has every producer and partition show
// that it works, ends the writes, lets the readers and queues catch up and reads each
// topic through. What goes wrong is in the history.
func (w *Workload) Finish(ctx context.Context) {
	w.endFaults()
	err := w.awaitWrites(ctx, "every producer has resumed")
	w.stopWriting()
	w.writing.Wait()
	// A cluster that is stuck would use up the patience of every wait in turn.
	var transactions sync.WaitGroup
	if err == nil {
		transactions.Go(func() { w.finishTransactions(ctx) })
		err = w.log.Await(ctx, w.cfg.Patience, CompactedTopic+" is compacted", w.compact)
	}
	if err == nil && w.awaitCaughtUp(ctx, Topic, Groups()) == nil && w.awaitCaughtUp(ctx, KafkaTopic, KafkaGroups()) == nil {
		w.awaitDrained(ctx)
	}
	transactions.Wait()
	w.stopReading()
	w.copying.Wait()
	w.reading.Wait()
	for _, topic := range Topics() {
		w.readThrough(ctx, topic.Name)
	}
}

// awaitCaughtUp ends each partition of a topic with a new message, and waits until its reader and groups are past that.
func (w *Workload) awaitCaughtUp(ctx context.Context, topic string, groups []string) error {
	if err := w.log.Await(ctx, w.cfg.Patience, "every partition of "+topic+" takes a write", w.newProbe(topic)); err != nil {
		return err
	}
	return w.log.Await(ctx, w.cfg.Patience, "the reader and the groups of "+topic+" have caught up", func(ctx context.Context) error {
		return w.caughtUp(ctx, topic, groups)
	})
}

func (w *Workload) caughtUp(ctx context.Context, topic string, groups []string) error {
	offsets, err := w.admin.Offsets(ctx, topic)
	if err != nil {
		return err
	}
	var total int64
	for _, o := range offsets {
		total += o.End
	}
	if passed := w.readers[topic].passed.Load(); passed < total {
		return fmt.Errorf("the reader has passed %d offsets of %d", passed, total)
	}
	for _, group := range groups {
		description, err := w.admin.DescribeGroup(ctx, group)
		if err != nil {
			return err
		}
		progress := make(map[int]client.GroupPartition)
		for _, p := range description.Partitions {
			progress[p.Partition] = p
		}
		for _, o := range offsets {
			if p := progress[o.Partition]; max(p.Committed, 0) < o.End {
				return fmt.Errorf("group %s is at %d of %d in partition %d (%s)", group, p.Committed, o.End, o.Partition, p.Note)
			}
		}
	}
	return nil
}

func (w *Workload) readThrough(ctx context.Context, topic string) {
	ctx, cancel := context.WithTimeout(ctx, w.cfg.Patience)
	defer cancel()
	e := history.Event{Op: history.Await, Start: w.log.Now(), Note: topic + " has been read through", Outcome: history.Failed}
	f, err := w.newPlainReader(ctx, history.FinalReader, client.ReaderConfig{Topics: []string{topic}, UntilEnd: true})
	if err == nil {
		err = f.run(ctx)
	}
	w.log.Record(e, err)
}

// Close stops every client.
func (w *Workload) Close() {
	w.stopWriting()
	w.stopReading()
	w.disconnect()
	for _, c := range w.clients {
		c.Close()
	}
	w.writing.Wait()
	w.copying.Wait()
	w.reading.Wait()
}

// transient reports whether a read's error is one after which to read on.
func transient(err error) bool { return errors.Is(err, client.ErrUnavailable) }
