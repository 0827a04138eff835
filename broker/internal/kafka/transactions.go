package kafka

// Any broker serves any call on a transaction, since the metastore has all of its state.
//
// A client that has KIP-890 gets a new epoch as each transaction ends, so a late request names only its own. An older
// client keeps its epoch, and its EndTxn does not say which transaction it is for. Such a client gives up a connection
// before it sends a request again. So a connection may end only a transaction that it has added to, or that began
// before the connection did.

import (
	"cmp"
	"context"
	"errors"
	"hash/crc32"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/xslices"
)

// These are the first versions of KIP-890's second part. In them a Produce or a TxnOffsetCommit adds itself to its
// transaction, and an EndTxn raises the epoch. Clients use them only if the broker also advertises the feature.
const (
	produceAdds         = 12
	txnOffsetCommitAdds = 5
	endTxnRaisesEpoch   = 5

	transactionFeature      = "transaction.version"
	transactionFeatureLevel = 2
)

// coordinatorOfTransactor returns the broker that a transactional id's client is sent to, and that lists the id.
func (c cluster) coordinatorOfTransactor(id string) int32 {
	if len(c.brokers) == 0 {
		return -1
	}
	return c.brokers[crc32.ChecksumIEEE([]byte(id))%uint32(len(c.brokers))].NodeID
}

func errTransactorForbidden(id string) refusal {
	return refuse(transactionalIDForbidden, "the token may not produce to transactional id %q", id)
}

// fencedCode tells a producer that another has taken its transactional id.
func (c *call) fencedCode() int16 {
	if since, ok := knowsProducerFenced[c.key]; ok && c.version >= since {
		return producerFenced
	}
	return invalidProducerEpoch
}

// knowsProducerFenced has the first version of each request that may be answered with PRODUCER_FENCED.
var knowsProducerFenced = map[kmsg.Key]int16{
	kmsg.InitProducerID: 4, kmsg.AddPartitionsToTxn: 2, kmsg.AddOffsetsToTxn: 2, kmsg.EndTxn: 2,
}

// endedCode tells a producer that its transaction is over, as after a timeout, and that it may abort and carry on.
//
// A client that keeps its epoch asks for a new one only after UNKNOWN_PRODUCER_ID. It cannot be told that in answer to
// a write or to offsets: Java would send the first again for ever, and take the second for fatal.
func (c *call) endedCode() int16 {
	switch {
	case c.key == kmsg.Produce && c.version >= 11, c.key == kmsg.TxnOffsetCommit && c.version >= 4,
		c.key == kmsg.EndTxn && c.version >= endTxnRaisesEpoch:
		return transactionAbortable
	case c.key == kmsg.Produce, c.key == kmsg.TxnOffsetCommit:
		return invalidProducerEpoch
	}
	return unknownProducerID
}

func (c *call) initTransactor(ctx context.Context, r *kmsg.InitProducerIDRequest, out *kmsg.InitProducerIDResponse) {
	timeout := time.Duration(r.TransactionTimeoutMillis) * time.Millisecond
	if timeout < 0 || timeout > limits.TransactionTimeout {
		out.ErrorCode = invalidTransactionTimeout
		return
	}
	var resume *metaapi.ProducerEpoch
	if r.Version >= 3 && r.ProducerID >= 0 {
		resume = &metaapi.ProducerEpoch{Producer: r.ProducerID, Epoch: r.ProducerEpoch}
	}
	transactor, err := c.Guard.InitKafkaTransactor(ctx, *r.TransactionalID, r.TransactionTimeoutMillis, resume)
	switch f, _ := errors.AsType[*fault.Error](err); {
	case err == nil:
		out.ProducerID, out.ProducerEpoch = transactor.Producer, transactor.Epoch
	case fault.Is(f, fault.ProducerFenced):
		out.ErrorCode = c.fencedCode()
	default:
		out.ErrorCode = forTransactions.of(err).code
	}
}

// addRefusals has the code for each refusal of an addition that does not depend on the request.
var addRefusals = map[metaapi.Code]int16{
	metaapi.Code_MARKER_PENDING:  concurrentTransactions,
	metaapi.Code_STALE_EPOCH:     unknownTopicOrPartition,
	metaapi.Code_OVER_CAPACITY:   invalidCommitOffsetSize,
	metaapi.Code_UNKNOWN_MEMBER:  int16(classicapi.Code_UNKNOWN_MEMBER_ID),
	metaapi.Code_OLD_GENERATION:  int16(classicapi.Code_ILLEGAL_GENERATION),
	metaapi.Code_FENCED_INSTANCE: int16(classicapi.Code_FENCED_INSTANCE_ID),
}

// add adds to a transaction, which the connection may then end.
func (c *call) add(ctx context.Context, add metaapi.AddToTransaction) (code int16) {
	number, err := c.Guard.AddToTransaction(ctx, add)
	refused, isRefused := errors.AsType[*metaapi.MetaError](err)
	switch {
	case err == nil:
		c.latestTransaction = max(c.latestTransaction, number)
		return 0
	case !isRefused:
		return forTransactions.of(err).code
	case refused.Code == metaapi.Code_PRODUCER_FENCED:
		return c.fencedCode()
	case refused.Code == metaapi.Code_TRANSACTION_ENDED, refused.Code == metaapi.Code_TRANSACTOR_NOT_FOUND:
		return c.endedCode()
	}
	return cmp.Or(addRefusals[refused.Code], invalidTxnState)
}

// addPartitionsToTxn adds all of the partitions, or none.
func (c *call) addPartitionsToTxn(
	ctx context.Context, r *kmsg.AddPartitionsToTxnRequest, out *kmsg.AddPartitionsToTxnResponse,
) error {
	add := metaapi.AddToTransaction{
		Name: r.TransactionalID, Writer: &metaapi.ProducerEpoch{Producer: r.ProducerID, Epoch: r.ProducerEpoch},
	}
	var code int16 // It is for the partitions that have no code of their own.
	named := make(map[metaapi.TopicPartition]bool)
	for _, t := range r.Topics {
		topic, err := c.lookup.ToProduce(ctx, t.Topic)
		result := kmsg.AddPartitionsToTxnResponseTopic{Topic: t.Topic}
		for _, id := range t.Partitions {
			outcome := kmsg.AddPartitionsToTxnResponseTopicPartition{Partition: id}
			switch {
			case err != nil:
				outcome.ErrorCode = forCursors.of(err).code
			case id < 0 || id >= topic.Partitions:
				outcome.ErrorCode = unknownTopicOrPartition
			case topic.Buffered:
				outcome.ErrorCode = invalidTopic
			default:
				named[metaapi.TopicPartition{Topic: topic.ID, Partition: id}] = true
			}
			if result.Partitions = append(result.Partitions, outcome); outcome.ErrorCode != 0 {
				code = operationNotAttempted
			}
		}
		out.Topics = append(out.Topics, result)
	}
	if code == 0 {
		for p := range named {
			add.Partitions = append(add.Partitions, &p)
		}
		code = c.add(ctx, add)
	}
	for _, t := range out.Topics {
		for i := range t.Partitions {
			t.Partitions[i].ErrorCode = cmp.Or(t.Partitions[i].ErrorCode, code)
		}
	}
	return nil
}

// addOffsetsToTxn only begins the transaction, if need be. A group needs no marker, so it is not recorded.
func (c *call) addOffsetsToTxn(
	ctx context.Context, r *kmsg.AddOffsetsToTxnRequest, out *kmsg.AddOffsetsToTxnResponse,
) error {
	if out.ErrorCode = c.checkGroup(r.Group); out.ErrorCode == 0 {
		writer := &metaapi.ProducerEpoch{Producer: r.ProducerID, Epoch: r.ProducerEpoch}
		out.ErrorCode = c.add(ctx, metaapi.AddToTransaction{Name: r.TransactionalID, Writer: writer})
	}
	return nil
}

// checkGroup returns the code that keeps a group's offsets out of a transaction, or 0.
func (c *call) checkGroup(name string) int16 {
	switch {
	case !c.lookup.MayConsumeGroup(name):
		return groupAuthorizationFailed
	case limits.CheckName("group", name) != nil:
		return invalidGroupID
	}
	return 0
}

func (c *call) txnOffsetCommit(
	ctx context.Context, r *kmsg.TxnOffsetCommitRequest, out *kmsg.TxnOffsetCommitResponse,
) error {
	plain := &kmsg.OffsetCommitRequest{
		Group: r.Group, Generation: r.Generation, MemberID: r.MemberID, InstanceID: r.InstanceID,
	}
	for _, t := range r.Topics {
		topic := kmsg.OffsetCommitRequestTopic{Topic: t.Topic}
		for _, p := range t.Partitions {
			topic.Partitions = append(topic.Partitions,
				kmsg.OffsetCommitRequestTopicPartition{Partition: p.Partition, Offset: p.Offset, Metadata: p.Metadata})
		}
		plain.Topics = append(plain.Topics, topic)
	}
	add := func(commit metaapi.CommitOffsets) int16 {
		if code := cmp.Or(c.checkGroup(r.Group), checkCommitSize(commit)); code != 0 {
			return code
		}
		return c.add(ctx, metaapi.AddToTransaction{
			Name: r.TransactionalID, Writer: &metaapi.ProducerEpoch{Producer: r.ProducerID, Epoch: r.ProducerEpoch},
			Offsets: &commit, OnlyIfOpen: r.Version < txnOffsetCommitAdds,
		})
	}
	for _, t := range c.commitWith(ctx, plain, add) {
		topic := kmsg.TxnOffsetCommitResponseTopic{Topic: t.Topic}
		for _, p := range t.Partitions {
			topic.Partitions = append(topic.Partitions, kmsg.TxnOffsetCommitResponseTopicPartition(p))
		}
		out.Topics = append(out.Topics, topic)
	}
	return nil
}

// errLateEnd ends a connection. If its client is still there, it sends the request again on a new one, which may end
// the transaction.
var errLateEnd = errors.New("an EndTxn may be for an earlier transaction than the one that is open")

func (c *call) endTxn(ctx context.Context, r *kmsg.EndTxnRequest, out *kmsg.EndTxnResponse) error {
	var latest *int64
	if r.Version < endTxnRaisesEpoch {
		latest = new(c.latestTransaction)
	}
	transactor := &brokerapi.Transactor{ID: r.TransactionalID, Producer: r.ProducerID, Epoch: r.ProducerEpoch}
	outcome, err := c.Guard.EndKafkaTransaction(ctx, transactor, r.Commit, latest)
	out.ProducerID, out.ProducerEpoch = -1, -1
	switch f, _ := errors.AsType[*fault.Error](err); {
	case fault.Is(f, fault.StaleCall):
		return errLateEnd
	case fault.Is(f, fault.ProducerFenced), fault.Is(f, fault.TransactorNotFound):
		// The outcome will never be known. After any code but this fatal one, a client would take it for an abort.
		out.ErrorCode = c.fencedCode()
	case err != nil:
		out.ErrorCode = forTransactions.of(err).code
	case outcome.Committed && !r.Commit:
		out.ErrorCode = invalidTxnState
	case !outcome.Committed && outcome.Following == nil:
		out.ErrorCode = c.fencedCode()
	case !outcome.Committed && r.Commit:
		out.ErrorCode = c.endedCode()
	case outcome.Following != nil:
		out.ProducerID, out.ProducerEpoch = outcome.Following.Producer, outcome.Following.Epoch
	}
	return nil
}

// transactionStates has every state that Kafka's protocol names, including two that Quire has no use for.
var transactionStates = []string{
	"Empty", "Ongoing", "PrepareCommit", "PrepareAbort", "CompleteCommit", "CompleteAbort", "Dead", "PrepareEpochFence",
}

// listTransactions lists this broker's share of the transactional ids. Clients ask every broker, and join the answers.
func (c *call) listTransactions(
	ctx context.Context, r *kmsg.ListTransactionsRequest, out *kmsg.ListTransactionsResponse,
) error {
	states, producers := xslices.Distinct(r.StateFilters), xslices.Distinct(r.ProducerIDFilters)
	for _, state := range states {
		if !slices.Contains(transactionStates, state) {
			out.UnknownStateFilters = append(out.UnknownStateFilters, state)
		}
	}
	records, err := c.Guard.ListTransactorRecords(ctx)
	out.ErrorCode = forTransactions.of(err).code
	cluster, now := c.cluster(), time.Now().UnixMilli()
	for _, t := range records {
		oldEnough := r.Version < 1 || r.DurationFilterMillis < 0 || t.Open && now-t.Time > r.DurationFilterMillis
		selected := oldEnough && passes(states, t.State) && passes(producers, t.Current.Producer)
		if selected && cluster.coordinatorOfTransactor(t.Name) == cluster.self {
			out.TransactionStates = append(out.TransactionStates, kmsg.ListTransactionsResponseTransactionState{
				TransactionalID: t.Name, ProducerID: t.Current.Producer, TransactionState: t.State,
			})
		}
	}
	return nil
}

// passes reports whether a sorted filter is empty, or has a value.
func passes[T cmp.Ordered](filter []T, value T) bool {
	_, found := slices.BinarySearch(filter, value)
	return found || len(filter) == 0
}

func (c *call) describeTransactions(
	ctx context.Context, r *kmsg.DescribeTransactionsRequest, out *kmsg.DescribeTransactionsResponse,
) error {
	answer := func(id string, code int16, t *access.TransactorRecord) {
		d := kmsg.DescribeTransactionsResponseTransactionState{TransactionalID: id, ErrorCode: code}
		if code == 0 {
			describeTransactor(&d, t)
		}
		out.TransactionStates = append(out.TransactionStates, d)
	}
	var allowed []string
	for _, id := range xslices.Distinct(r.TransactionalIDs) {
		if c.lookup.MayUseTransactor(id) {
			allowed = append(allowed, id)
		} else {
			answer(id, transactionalIDForbidden, nil)
		}
	}
	records, err := c.Guard.TransactorRecords(ctx, allowed)
	for i, id := range allowed {
		switch {
		case err != nil:
			answer(id, forTransactions.of(err).code, nil)
		case records[i] == nil:
			answer(id, transactionalIDNotFound, nil)
		default:
			answer(id, 0, records[i])
		}
	}
	return nil
}

func describeTransactor(d *kmsg.DescribeTransactionsResponseTransactionState, t *access.TransactorRecord) {
	d.State, d.TimeoutMillis, d.StartTimestamp = t.State, t.TimeoutMs, -1
	d.ProducerID, d.ProducerEpoch = t.Current.Producer, t.Current.Epoch
	if t.Open {
		d.StartTimestamp = t.Time
	}
	for _, p := range t.Partitions {
		if len(d.Topics) == 0 || d.Topics[len(d.Topics)-1].Topic != p.Topic {
			d.Topics = append(d.Topics, kmsg.DescribeTransactionsResponseTransactionStateTopic{Topic: p.Topic})
		}
		last := &d.Topics[len(d.Topics)-1]
		last.Partitions = append(last.Partitions, p.ID)
	}
}
