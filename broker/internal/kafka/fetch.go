package kafka

import (
	"context"
	"encoding/binary"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/rpc/wire"
)

const (
	// boundsTimeout is how long a response waits to learn the bounds of a partition that is being taken over.
	boundsTimeout = 100 * time.Millisecond
	// backlogInterval is how often a fetch that wants more than one byte looks whether there are enough.
	backlogInterval = 25 * time.Millisecond
	// crossingTime is how long past its deadline a fetch goes on crossing gaps, such as a long aborted transaction.
	crossingTime = time.Second
)

// isolationOf translates a request's isolation level. The broker leaves aborted batches out, so a response never lists
// aborted transactions. It keeps the markers, without which a client would not get to the partition's end.
func isolationOf(level int8) brokerapi.Isolation {
	if level == 0 {
		return brokerapi.Isolation_UNCOMMITTED
	}
	return brokerapi.Isolation_COMMITTED_WITH_MARKERS
}

// A fetch is one request in progress.
type fetch struct {
	*call
	request  *kmsg.FetchRequest
	deadline time.Time
	direct   bool
	// reads has one for each partition of the request, in order. open has those that the broker could look for.
	reads, open []*read
}

// A read is what a fetch has found in one partition.
type read struct {
	wanted *kmsg.FetchRequestTopicPartition
	// position is at the offset that is wanted, or past a gap that begins there.
	position *brokerapi.Position
	code     int16
	batches  []*brokerapi.StoredBatch
	// start, stable and end are the log start offset, the last stable offset and the high watermark.
	start, stable, end int64
}

// A gapStart is a place at which a client has met a gap.
type gapStart struct {
	topic     int64
	partition int32
	offset    int64
}

func (r *read) gapStart() gapStart {
	return gapStart{r.position.TopicID, r.position.Partition, r.wanted.FetchOffset}
}

func (c *call) fetch(ctx context.Context, request kmsg.Request, out *wire.Encoder) error {
	r := request.(*kmsg.FetchRequest)
	if r.SessionID != 0 && r.SessionEpoch > 0 {
		// The broker never begins a session, so the client has this one from elsewhere.
		response := r.ResponseKind().(*kmsg.FetchResponse)
		response.ErrorCode = fetchSessionIDNotFound
		out.Append(response.AppendTo(nil))
		return nil
	}
	wait := min(time.Duration(r.MaxWaitMillis)*time.Millisecond, limits.LongPoll)
	f := &fetch{call: c, request: r, deadline: time.Now().Add(wait), direct: !c.forwards()}
	f.findPartitions(ctx)
	if len(f.open) < len(f.reads) || r.MinBytes <= 0 {
		f.deadline = time.Now()
	}
	var throttled time.Duration
	ctx = access.WithDelayTotal(ctx, &throttled)
	if r.MinBytes > 1 {
		f.awaitMinBytes(ctx)
	}
	if err := f.readBatches(ctx); err != nil {
		return err
	}
	f.fitToLimits()
	f.findBounds(ctx)
	f.encode(out, throttled)
	return nil
}

func (f *fetch) findPartitions(ctx context.Context) {
	for _, t := range f.request.Topics {
		name, id, code := f.findTopic(ctx, t)
		for i := range t.Partitions {
			p := &t.Partitions[i]
			r := &read{wanted: p, code: code, start: -1, stable: -1, end: -1}
			if f.reads = append(f.reads, r); code == 0 && p.FetchOffset < 0 {
				r.code = offsetOutOfRange
			}
			if r.code != 0 {
				continue
			}
			// A read stops once it has passed its limit, and Kafka's may not be passed. With half of Kafka's limit, it is rare
			// that a batch is read only to be left out.
			r.position = &brokerapi.Position{
				Topic: name, TopicID: id, Partition: p.Partition, MaxBytes: new(max(p.PartitionMaxBytes/2, 1)),
				Isolation: isolationOf(f.request.IsolationLevel),
			}
			r.position.Offset = max(p.FetchOffset, f.gaps[r.gapStart()])
			f.open = append(f.open, r)
		}
	}
}

func (f *fetch) findTopic(ctx context.Context, t kmsg.FetchRequestTopic) (name string, id int64, code int16) {
	byID := f.request.Version >= 13
	if name = t.Topic; byID {
		name = f.nameOf(ctx, t.TopicID)
	}
	if byID && name == "" {
		return "", 0, unknownTopicID
	}
	topic, err := f.lookup.ToConsume(ctx, name)
	switch {
	case err != nil:
		return "", 0, forPartitions.of(err).code
	case byID && topic.ID != idIn(t.TopicID):
		return "", 0, unknownTopicID
	}
	return name, topic.ID, 0
}

// seek asks the owners about the open partitions, and about their backlogs if those are wanted. It does not wait long,
// and returns nil if the guard refuses.
func (f *fetch) seek(ctx context.Context, backlogs bool) []*brokerapi.Offsets {
	ctx, cancel := context.WithTimeout(ctx, boundsTimeout)
	defer cancel()
	request := &brokerapi.SeekRequest{Direct: f.direct, Unconfirmed: true}
	for _, r := range f.open {
		query := &brokerapi.SeekQuery{Topic: r.position.Topic, TopicID: r.position.TopicID, Partition: r.position.Partition}
		if backlogs {
			query.BacklogFrom, query.Isolation = &r.position.Offset, r.position.Isolation
		}
		request.Queries = append(request.Queries, query)
	}
	found, _ := f.Guard.Seek(ctx, request)
	return found
}

// awaitMinBytes returns once the partitions have about as many bytes as the client wants, or an error to report, or at
// the deadline. It holds no batches meanwhile.
func (f *fetch) awaitMinBytes(ctx context.Context) {
	for ctx.Err() == nil && time.Now().Before(f.deadline) {
		missing := int64(min(f.request.MinBytes, f.request.MaxBytes, limits.FetchBytes))
		for i, found := range f.seek(ctx, true) {
			offset := f.open[i].position.Offset
			missing -= found.BacklogBytes
			if missing <= 0 || found.Error != nil || offset < found.StartOffset || offset > found.EndOffset {
				return
			}
		}
		rpcserver.Park(ctx, func() { backoff.Sleep(ctx, min(time.Until(f.deadline), backlogInterval)) })
	}
}

// readBatches fetches the open partitions. Kafka's protocol cannot tell of a gap, and its clients would take an error
// for a reason to jump to the partition's end. So they are given what follows the gap.
func (f *fetch) readBatches(ctx context.Context) error {
	request := &brokerapi.FetchRequest{MaxBytes: max(f.request.MaxBytes, 1), Direct: f.direct}
	for _, r := range f.open {
		request.Positions = append(request.Positions, r.position)
	}
	defer f.rememberGaps()
	for {
		request.WaitMs = int32(max(time.Until(f.deadline).Milliseconds(), 0))
		response, err := f.Guard.Fetch(ctx, request)
		if err != nil {
			return err
		}
		if f.crossGaps(response.Results) && time.Since(f.deadline) < crossingTime {
			continue
		}
		for _, result := range response.Results {
			r := f.open[result.Position]
			r.batches, r.code = result.Batches, forPartitions.of(result.Error).code
			if len(r.batches) > 0 {
				r.stable, r.end = result.EndOffset, result.EndOffset
			} else if result.Gap != nil && result.Gap.Reason == brokerapi.GapReason_EXPIRED {
				r.code = offsetOutOfRange // The messages have expired, which is what this code means in Kafka too.
			}
		}
		return nil
	}
}

// crossGaps moves each position that is at a gap to its end, and reports whether there were any.
func (f *fetch) crossGaps(results []*brokerapi.Fetched) (crossed bool) {
	for _, result := range results {
		if gap := result.Gap; gap != nil && gap.Reason != brokerapi.GapReason_EXPIRED {
			position := f.open[result.Position].position
			position.Offset, crossed = gap.NextOffset, true
			if gap.Reason == brokerapi.GapReason_COMPACTED {
				continue
			}
			f.gapsCrossed.Inc()
			f.Logger.Warn("a Kafka client is skipping a gap, in which messages may have been lost",
				"topic", position.Topic, "partition", position.Partition, "first", gap.FirstOffset, "next", gap.NextOffset,
				"client_id", printable(f.clientID), "from", f.host)
		}
	}
	return crossed
}

// rememberGaps keeps a client that waits at a gap from crossing it anew with each fetch.
func (f *fetch) rememberGaps() {
	f.gaps = nil
	for _, r := range f.open {
		if r.position.Offset == r.wanted.FetchOffset {
			continue
		}
		if f.gaps == nil {
			f.gaps = make(map[gapStart]int64)
		}
		f.gaps[r.gapStart()] = r.position.Offset
	}
}

// fitToLimits leaves out the batches that would pass the client's limits. A partition's first batch may pass that
// partition's limit, and the response's first batch any limit, so that a large one cannot stop the client.
func (f *fetch) fitToLimits() {
	total := 0
	for _, r := range f.open {
		size := 0
		for i, b := range r.batches {
			size += len(b.Batch)
			if i > 0 && size > int(r.wanted.PartitionMaxBytes) || total > 0 && total+len(b.Batch) > int(f.request.MaxBytes) {
				r.batches = r.batches[:i]
				break
			}
			total += len(b.Batch)
		}
	}
}

// findBounds learns each partition's start and end. The end is that of the ledgers, since a gap after them may be too
// long for a batch to take a client past it. A client that has found no message on its way gets a filler.
func (f *fetch) findBounds(ctx context.Context) {
	for i, found := range f.seek(ctx, false) {
		if found.Error != nil {
			continue
		}
		r := f.open[i]
		r.start, r.stable, r.end = found.StartOffset, found.MessageEnd, found.MessageEnd
		if found.UncommittedEnd != nil {
			r.end = *found.UncommittedEnd
		}
		switch passed := min(r.position.Offset, r.end); {
		case r.code != 0:
		case len(r.batches) == 0 && passed > r.wanted.FetchOffset:
			r.batches = []*brokerapi.StoredBatch{{Batch: record.NewFiller(r.wanted.FetchOffset, passed)}}
		case r.position.Offset >= r.end && found.UncommittedEnd == nil:
			r.stable, r.end = r.wanted.FetchOffset, r.wanted.FetchOffset
		case r.position.Offset >= r.stable:
			r.stable = min(r.stable, r.wanted.FetchOffset)
		}
	}
}

// encode writes the response. The library's encoder would copy the batches.
func (f *fetch) encode(out *wire.Encoder, throttled time.Duration) {
	e, version := encoder{out: out, flexible: f.request.IsFlexible()}, f.request.Version
	e.int32(int32(throttled.Milliseconds()))
	if version >= 7 {
		e.int16(0) // The error code.
		e.int32(0) // No session.
	}
	reads := f.reads
	e.length(len(f.request.Topics))
	for _, t := range f.request.Topics {
		if version >= 13 {
			e.pending = append(e.pending, t.TopicID[:]...)
		} else {
			e.string(t.Topic)
		}
		e.length(len(t.Partitions))
		for _, r := range reads[:len(t.Partitions)] {
			r.encode(&e, version)
		}
		reads = reads[len(t.Partitions):]
		e.endStruct()
	}
	e.endStruct()
	e.flush()
}

func (r *read) encode(e *encoder, version int16) {
	e.int32(r.wanted.Partition)
	e.int16(r.code)
	e.int64(r.end)
	e.int64(r.stable)
	if version >= 5 {
		e.int64(r.start)
	}
	e.length(0) // The aborted transactions.
	if version >= 11 {
		e.int32(-1) // No other replica is preferred.
	}
	size := 0
	for _, b := range r.batches {
		size += len(b.Batch)
	}
	e.length(size)
	e.flush()
	for _, b := range r.batches {
		e.out.Append(b.Batch)
	}
	e.endStruct()
}

// An encoder gathers small fields for a frame.
type encoder struct {
	out      *wire.Encoder
	flexible bool
	pending  []byte
}

func (e *encoder) int16(n int16) { e.pending = binary.BigEndian.AppendUint16(e.pending, uint16(n)) }
func (e *encoder) int32(n int32) { e.pending = binary.BigEndian.AppendUint32(e.pending, uint32(n)) }
func (e *encoder) int64(n int64) { e.pending = binary.BigEndian.AppendUint64(e.pending, uint64(n)) }

// length begins a list, or some bytes.
func (e *encoder) length(n int) {
	if e.flexible {
		e.pending = binary.AppendUvarint(e.pending, uint64(n)+1)
	} else {
		e.int32(int32(n))
	}
}

func (e *encoder) string(text string) {
	if e.flexible {
		e.length(len(text))
	} else {
		e.int16(int16(len(text)))
	}
	e.pending = append(e.pending, text...)
}

// endStruct says that a struct has no tagged fields.
func (e *encoder) endStruct() {
	if e.flexible {
		e.pending = append(e.pending, 0)
	}
}

// flush gives the frame what is pending. The frame may keep those bytes, so later ones go after them.
func (e *encoder) flush() {
	e.out.Append(e.pending)
	e.pending = e.pending[len(e.pending):]
}

// These timestamps ask for a partition's bounds.
const (
	latest   = -1
	earliest = -2
)

func (c *call) listOffsets(ctx context.Context, r *kmsg.ListOffsetsRequest, out *kmsg.ListOffsetsResponse) error {
	var request brokerapi.SeekRequest
	var answers []*kmsg.ListOffsetsResponseTopicPartition
	// A search may read and decompress batches. So, as in Kafka, a request may name each partition only once.
	named := make(map[topicPartition]int)
	for _, t := range r.Topics {
		for _, p := range t.Partitions {
			named[topicPartition{t.Topic, p.Partition}]++
		}
	}
	for _, t := range r.Topics {
		topic, err := c.lookup.ToSee(ctx, t.Topic)
		partitions := make([]kmsg.ListOffsetsResponseTopicPartition, len(t.Partitions))
		out.Topics = append(out.Topics, kmsg.ListOffsetsResponseTopic{Topic: t.Topic, Partitions: partitions})
		code := forPartitions.of(err).code
		for i, p := range t.Partitions {
			answer := &partitions[i]
			answer.Default()
			answer.Partition, answer.ErrorCode, answer.Timestamp = p.Partition, code, p.Timestamp
			if code == 0 && p.Timestamp < earliest {
				answer.ErrorCode = unsupportedVersion
			}
			if code == 0 && named[topicPartition{t.Topic, p.Partition}] > 1 {
				answer.ErrorCode = invalidRequest
			}
			if answer.ErrorCode != 0 {
				answer.Timestamp = -1
				continue
			}
			query := &brokerapi.SeekQuery{
				Topic: topic.Name, TopicID: topic.ID, Partition: p.Partition, Isolation: isolationOf(r.IsolationLevel),
			}
			if p.Timestamp >= 0 {
				query.Timestamp = &p.Timestamp
			}
			request.Queries, answers = append(request.Queries, query), append(answers, answer)
		}
	}
	found, err := c.Guard.Seek(ctx, &request)
	for i, offsets := range found {
		fillOffset(answers[i], offsets)
	}
	return err
}

// fillOffset completes an answer that has the timestamp which was asked for.
func fillOffset(answer *kmsg.ListOffsetsResponseTopicPartition, found *brokerapi.Offsets) {
	asked := answer.Timestamp
	answer.Timestamp, answer.ErrorCode = -1, forPartitions.of(found.Error).code
	switch {
	case found.Error != nil:
	case asked == earliest:
		answer.Offset = found.StartOffset
	case asked == latest:
		answer.Offset = found.MessageEnd
	case found.Timestamp != nil:
		answer.Offset, answer.Timestamp = found.Offset, *found.Timestamp
	}
	if answer.Offset >= 0 {
		answer.OldStyleOffsets = []int64{answer.Offset}
	}
}
