package kafka_test

import (
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

const commit, abort = true, false

// A transactor is a transactional producer that writes to the first partition. A copy of one sends its late requests.
type transactor struct {
	f    *fixture
	conn *conn
	// raisesEpoch is set if it has KIP-890.
	raisesEpoch bool
	id          string
	producer    int64
	epoch       int16
	sequence    int32
}

func (f *fixture) newTransactor(raisesEpoch bool) *transactor {
	f.t.Helper()
	x := &transactor{f: f, conn: f.owner.DialKafka(), raisesEpoch: raisesEpoch, id: "shop", producer: -1, epoch: -1}
	f.want("the code of InitProducerId", x.init(60_000), 0)
	return x
}

// forEachKind runs a test for a client that keeps its epoch, and for one that has KIP-890.
func forEachKind(t *testing.T, test func(f *fixture, raisesEpoch bool)) {
	t.Helper()
	t.Parallel()
	for name, raisesEpoch := range map[string]bool{"keeping its epoch": false, "with KIP-890": true} {
		t.Run(name, func(t *testing.T) { test(start(t, config{}, client.TopicSettings{}), raisesEpoch) })
	}
}

// pick returns the first value for a client that keeps its epoch, and else the second.
func (x *transactor) pick(older, newer int16) int16 {
	if x.raisesEpoch {
		return newer
	}
	return older
}

func (x *transactor) init(timeoutMs int32) int16 {
	out := testcluster.Ask[*kmsg.InitProducerIDResponse](x.conn, &kmsg.InitProducerIDRequest{
		Version: 4, TransactionalID: &x.id, TransactionTimeoutMillis: timeoutMs,
		ProducerID: x.producer, ProducerEpoch: x.epoch,
	})
	if out.ErrorCode == 0 {
		x.producer, x.epoch, x.sequence = out.ProducerID, out.ProducerEpoch, 0
	}
	return out.ErrorCode
}

// add adds the first partition of each topic, and returns their codes.
func (x *transactor) add(topics ...string) (codes []int16) {
	r := &kmsg.AddPartitionsToTxnRequest{Version: 3, TransactionalID: x.id, ProducerID: x.producer, ProducerEpoch: x.epoch}
	for _, name := range topics {
		r.Topics = append(r.Topics, kmsg.AddPartitionsToTxnRequestTopic{Topic: name, Partitions: []int32{0}})
	}
	for _, t := range testcluster.Ask[*kmsg.AddPartitionsToTxnResponse](x.conn, r).Topics {
		codes = append(codes, t.Partitions[0].ErrorCode)
	}
	return codes
}

func (x *transactor) produce(value string) int16 {
	b := batch(value)
	b.SetTransactional(x.producer, x.epoch, x.sequence)
	r := produceRequest("orders", 0, b)
	r.Version, r.TransactionID = x.pick(9, 12), &x.id
	code := testcluster.Ask[*kmsg.ProduceResponse](x.conn, r).Topics[0].Partitions[0].ErrorCode
	if code == 0 {
		x.sequence++
	}
	return code
}

func (x *transactor) write(value string) {
	x.f.t.Helper()
	if !x.raisesEpoch {
		x.f.want("the code of AddPartitionsToTxn", x.add("orders"), "[0]")
	}
	x.f.want("the code of a write", x.produce(value), 0)
}

func (x *transactor) addOffsets() int16 {
	return testcluster.Ask[*kmsg.AddOffsetsToTxnResponse](x.conn, &kmsg.AddOffsetsToTxnRequest{
		Version: 3, TransactionalID: x.id, ProducerID: x.producer, ProducerEpoch: x.epoch, Group: group,
	}).ErrorCode
}

func (x *transactor) sendOffset(m *member, offset int64) int16 {
	return testcluster.Ask[*kmsg.TxnOffsetCommitResponse](x.conn, &kmsg.TxnOffsetCommitRequest{
		Version: x.pick(3, 5), TransactionalID: x.id, ProducerID: x.producer, ProducerEpoch: x.epoch,
		Group: group, MemberID: m.id, Generation: m.generation,
		Topics: []kmsg.TxnOffsetCommitRequestTopic{{
			Topic: "orders", Partitions: []kmsg.TxnOffsetCommitRequestTopicPartition{{Offset: offset}},
		}},
	}).Topics[0].Partitions[0].ErrorCode
}

func (x *transactor) endRequest(commit bool) *kmsg.EndTxnRequest {
	return &kmsg.EndTxnRequest{
		Version: x.pick(3, 5), TransactionalID: x.id, ProducerID: x.producer, ProducerEpoch: x.epoch, Commit: commit,
	}
}

func (x *transactor) end(commit bool) int16 {
	out := testcluster.Ask[*kmsg.EndTxnResponse](x.conn, x.endRequest(commit))
	if x.raisesEpoch && out.ProducerID >= 0 {
		x.producer, x.epoch, x.sequence = out.ProducerID, out.ProducerEpoch, 0
	}
	return out.ErrorCode
}

func (x *transactor) describe() kmsg.DescribeTransactionsResponseTransactionState {
	r := &kmsg.DescribeTransactionsRequest{TransactionalIDs: []string{x.id}}
	return testcluster.Ask[*kmsg.DescribeTransactionsResponse](x.conn, r).TransactionStates[0]
}

// awaitState waits for the state of the latest transaction. A complete one has its markers.
func (x *transactor) awaitState(state string) {
	x.f.t.Helper()
	x.f.Until("the transaction is "+state, func() bool { return x.describe().State == state })
}

// read describes the first partition at an isolation level, as "stable/end [offset:value ...]". A marker is "|".
func (f *fixture) read(level int8, offset int64) string {
	f.t.Helper()
	r := fetchRequest(offset)
	r.IsolationLevel = level
	p := testcluster.Ask[*kmsg.FetchResponse](f.conn, r).Topics[0].Partitions[0]
	f.want("the fetch's code and aborted transactions", []any{p.ErrorCode, p.AbortedTransactions}, "[0 []]")
	return fmt.Sprintf("%d/%d %v", p.LastStableOffset, p.HighWatermark, f.messagesIn(p.RecordBatches))
}

const readUncommitted, readCommitted = 0, 1

func (f *fixture) latestOffset(level int8) int64 {
	r := &kmsg.ListOffsetsRequest{Version: 6, IsolationLevel: level, Topics: []kmsg.ListOffsetsRequestTopic{{
		Topic: "orders", Partitions: []kmsg.ListOffsetsRequestTopicPartition{{Timestamp: -1}},
	}}}
	return testcluster.Ask[*kmsg.ListOffsetsResponse](f.conn, r).Topics[0].Partitions[0].Offset
}

func TestAReaderOfCommittedMessagesStopsAtAnOpenTransactionAndSkipsAnAbortedOne(t *testing.T) {
	forEachKind(t, func(f *fixture, raisesEpoch bool) {
		f.store(batch("a"))
		x := f.newTransactor(raisesEpoch)
		x.write("b")
		f.store(batch("c"))
		f.want("committed messages", f.read(readCommitted, 0), "1/3 [0:a]")
		f.want("past the stable offset", f.read(readCommitted, 2), "1/3 []")
		f.want("all messages", f.read(readUncommitted, 0), "1/3 [0:a 1:b 2:c]")
		f.want("the latest offsets", []int64{f.latestOffset(readCommitted), f.latestOffset(readUncommitted)}, "[1 3]")

		f.want("the abort", x.end(abort), 0)
		x.awaitState("CompleteAbort")
		x.write("d")
		f.want("the commit", x.end(commit), 0)
		x.awaitState("CompleteCommit")
		f.want("committed messages", f.read(readCommitted, 0), "6/6 [0:a 2:c 3:| 4:d 5:|]")
		f.want("all messages", f.read(readUncommitted, 0), "6/6 [0:a 1:b 2:c 3:| 4:d 5:|]")

		x.write("e")
		deleted := testcluster.Ask[*kmsg.DeleteRecordsResponse](f.conn, &kmsg.DeleteRecordsRequest{
			Topics: []kmsg.DeleteRecordsRequestTopic{{
				Topic: "orders", Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Offset: 7}, {Offset: 8}},
			}},
		}).Topics[0].Partitions
		f.want("deleting up to the end", []any{deleted[0].ErrorCode, deleted[0].LowWatermark}, "[0 6]")
		f.want("deleting past it", deleted[1].ErrorCode, offsetOutOfRange)
	})
}

func TestADelayedCommitOrAbortNeverEndsALaterTransaction(t *testing.T) {
	forEachKind(t, func(f *fixture, raisesEpoch bool) {
		x := f.newTransactor(raisesEpoch)
		for _, first := range []bool{commit, abort} {
			x.write("a")
			// The client gives up on its request and its connection, and sends the request again on another.
			late := *x
			x.conn = f.owner.DialKafka()
			f.want("the retry", x.end(first), 0)
			x.write("b")
			if raisesEpoch {
				f.want("the delayed request, which learns of its own transaction", late.end(first), 0)
			} else {
				late.conn.Send(late.endRequest(first))
				f.wantClosed(late.conn)
			}
			f.want("the later transaction", x.describe().State, "Ongoing")
			f.want("its own end", x.end(!first), 0)
		}
		x.awaitState("CompleteCommit")
		f.want("committed messages", f.read(readCommitted, 0), "8/8 [0:a 1:| 3:| 5:| 6:b 7:|]")
	})
}

func TestAnEndIsAnsweredWithWhatHappened(t *testing.T) {
	forEachKind(t, func(f *fixture, raisesEpoch bool) {
		x := f.newTransactor(raisesEpoch)
		x.write("a")
		retry, contrary := *x, *x
		f.want("a commit", x.end(commit), 0)
		f.want("its retry, and the epoch that it gives", []int16{retry.end(commit), retry.epoch}, []int16{0, x.epoch})
		f.want("an abort after it", contrary.end(abort), invalidTxnState)

		x.write("b")
		successor := f.newTransactor(raisesEpoch)
		for _, outcome := range []bool{abort, commit} {
			f.want("a fenced commit", x.end(commit), fenced)
			successor.write("c")
			f.want("the successor's end", successor.end(outcome), 0)
		}
		f.want("a fenced producer's requests",
			[]int16{x.end(commit), x.end(abort), x.add("orders")[0], x.addOffsets(), x.init(60_000), x.produce("d")},
			[]int16{fenced, fenced, fenced, fenced, fenced, oldEpoch})

		successor.write("e")
		f.Metastores[0].Kill()
		f.Until("the broker has noticed", func() bool { return f.owner.Metric("quire_broker_metastore_reachable") == 0 })
		f.want("a commit without the metastore", successor.end(commit), noCoordinator)
	})
}

func TestAProducerCarriesOnAfterItsTransactionHasTimedOut(t *testing.T) {
	forEachKind(t, func(f *fixture, raisesEpoch bool) {
		x := &transactor{f: f, conn: f.conn, raisesEpoch: raisesEpoch, id: "shop", producer: -1}
		f.want("too long a timeout", x.init(3_600_000), invalidTimeout)
		f.want("a short one", x.init(1), 0)
		f.want("beginning", x.addOffsets(), 0)
		x.awaitState("CompleteAbort")
		f.want("a write", x.produce("a"), x.pick(oldEpoch, abortable))
		f.want("a commit", x.end(commit), x.pick(unknownProducer, abortable))
		f.want("an abort", x.end(abort), 0)
		if !raisesEpoch {
			f.want("adding at the old epoch", x.addOffsets(), unknownProducer)
			f.want("asking for the next", x.init(1), 0)
		}
		f.want("beginning again", x.addOffsets(), 0)

		x.id = "forgotten"
		f.want("an id that the cluster does not know", x.addOffsets(), unknownProducer)
		f.want("starting again", x.init(60_000), 0)
		x.write("b")
	})
}

func TestOffsetsInATransactionAreUnstableUntilItEnds(t *testing.T) {
	forEachKind(t, func(f *fixture, raisesEpoch bool) {
		x, m := f.newTransactor(raisesEpoch), &member{conn: f.conn}
		f.lead(m)
		stable := func() string {
			r := &kmsg.OffsetFetchRequest{Version: 7, Group: group, RequireStable: true}
			r.Topics = []kmsg.OffsetFetchRequestTopic{{Topic: "orders", Partitions: []int32{0}}}
			p := testcluster.Ask[*kmsg.OffsetFetchResponse](f.conn, r).Topics[0].Partitions[0]
			return fmt.Sprint(p.ErrorCode, p.Offset)
		}
		send := func(offset int64) {
			if !raisesEpoch {
				f.want("offsets outside a transaction", x.sendOffset(m, offset), invalidTxnState)
				f.want("the code of AddOffsetsToTxn", x.addOffsets(), 0)
			}
			f.want("the code of TxnOffsetCommit", x.sendOffset(m, offset), 0)
			f.want("the stable offset", stable(), fmt.Sprint(unstableOffsets, -1))
		}
		send(5)
		f.want("the commit", x.end(commit), 0)
		f.want("the stable offset", stable(), "0 5")
		send(7)
		f.want("the offset, stable or not", committed(f.conn), `0 5 ""`)
		f.want("an earlier generation", x.sendOffset(&member{id: m.id}, 8), illegalGeneration)
		f.want("a stranger", x.sendOffset(&member{id: "other", generation: m.generation}, 8), unknownMember)
		f.want("the abort", x.end(abort), 0)
		f.want("the stable offset", stable(), "0 5")
	})
}

func TestATransactionTakesOnlyWhatItsTokenAndItsTopicsAllow(t *testing.T) {
	f := start(t, config{Secure: true}, client.TopicSettings{})
	f.CreateTopic("payroll", client.TopicSettings{Replicas: 1})
	f.CreateTopic("clicks", client.TopicSettings{Replicas: 1, Durability: client.DurabilityBuffered})
	login := func(id string, produce ...string) *transactor {
		rights := client.TokenSettings{Produce: append(produce, id)}
		c, _ := f.login("PLAIN", "\x00\x00"+testkit.Must(f.Client().CreateToken(t.Context(), id, rights))(t))
		x := &transactor{f: f, conn: c, id: id, producer: -1}
		f.want("its own id", x.init(60_000), 0)
		return x
	}
	x, other := login("shop", "orders", "clicks"), login("bank", "orders")
	f.want("adding", x.add("orders", "payroll", "clicks"), []int16{notAttempted, topicForbidden, invalidTopic})
	f.want("a partition that was not added", x.produce("a"), invalidRecord)
	x.write("a")
	f.want("a group", []int16{x.addOffsets(), x.sendOffset(&member{generation: -1}, 1)},
		[]int16{groupForbidden, topicForbidden})

	f.want("the topics described", x.describe().Topics[0].Topic, "orders")
	list := func(x *transactor, states ...string) (ids []string) {
		r := &kmsg.ListTransactionsRequest{StateFilters: states}
		for _, s := range testcluster.Ask[*kmsg.ListTransactionsResponse](x.conn, r).TransactionStates {
			ids = append(ids, s.TransactionalID+":"+s.TransactionState)
		}
		return ids
	}
	f.want("the lists", [][]string{list(x), list(other), list(other, "Ongoing")}, "[[shop:Ongoing] [bank:Empty] []]")

	x.conn = other.conn
	codes := []int16{x.init(60_000), x.add("orders")[0], x.produce("b"), x.end(abort), x.describe().ErrorCode}
	for _, code := range codes {
		f.want("another token's id", code, transactorForbidden)
	}
}
