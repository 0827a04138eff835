package rpcserver

import (
	"context"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc/wire"
)

// What one connection may hold.
const (
	// connBytes bounds its requests in progress. Each costs callOverhead more than its size, which bounds their number.
	connBytes    = 2 * (limits.FrameBytes + callOverhead)
	callOverhead = 4 << 10
	// connBulkyCalls bounds its bulky calls that are running, or whose replies are unsent.
	connBulkyCalls = 8
	// A frame of up to smallFrame bytes is read however busy the server is, so long as the connection's requests in
	// progress, with that frame, cost no more than guaranteedBytes.
	guaranteedBytes = 32 << 10
	smallFrame      = wire.ReadBuffer
	// guaranteedElements is how many list elements each of its requests may have however busy the server is.
	guaranteedElements = 32
	// A frame's buffer grows by a factor of frameGrowth as its bytes arrive. See readFrame.
	frameGrowth = 4
)

// What all of a server's clients may hold together, beyond what is guaranteed to each. Other nodes do not count, since
// they would deadlock if they waited behind the clients whose calls they forward.
const (
	// serverBytes bounds the requests over smallFrame that are arriving or in progress.
	serverBytes = 4 * limits.FrameBytes
	// serverCalls bounds the number of smaller requests.
	serverCalls = 8192
	// serverReplyBytes bounds what is reserved for the replies over smallFrame that are being built or are unsent.
	serverReplyBytes = 32 * ReplyShare
	// serverElements bounds list elements, since a byte on the wire may take a hundred once decoded.
	serverElements = 4 * limits.FrameElements
)

// peerBytes bounds the requests over smallFrame of all other nodes together, and separately the replies to them. Each
// of their connections may have one request and one reply beyond it, so no node depends on another to make progress. A
// node that freezes can therefore keep what it holds, and needs no timeout.
const peerBytes = 2 * limits.FrameBytes

// quotas are a server's limits. They are separate, so that small parked calls delay no producer.
type quotas struct {
	bytes, calls, replies, elements *quota
	// overflow lets one request at a time go beyond bytes. Frames that are partly read could otherwise hold all of
	// those between them, and each wait for the others.
	overflow *quota
	// replyOverflow lets one reply at a time go beyond replies. Only a node's connection has it.
	replyOverflow *quota
}

func newQuotas() quotas {
	return quotas{
		bytes:    newQuota(serverBytes),
		calls:    newQuota(serverCalls),
		replies:  newQuota(serverReplyBytes),
		elements: newQuota(serverElements),
		overflow: newQuota(1),
	}
}

// newUnauthenticatedQuotas needs none for bytes or calls, since such a connection is kept within guaranteedBytes.
func newUnauthenticatedQuotas() quotas {
	return quotas{replies: newQuota(maxReservedReply), elements: newQuota(limits.FrameElements)}
}

// newPeerQuotas leaves out the overflows, since each connection has its own.
func newPeerQuotas() quotas {
	return quotas{bytes: newQuota(peerBytes), replies: newQuota(peerBytes)}
}

// A quota is a semaphore that knows whether anybody is waiting for it.
type quota struct {
	sem     *semaphore.Weighted
	waiting atomic.Int32
}

func newQuota(size int64) *quota { return &quota{sem: semaphore.NewWeighted(size)} }

func (q *quota) contended() bool { return q.waiting.Load() > 0 }

// hasFree reports whether an amount could be reserved now.
func (q *quota) hasFree(amount int64) bool {
	if !q.sem.TryAcquire(amount) {
		return false
	}
	q.sem.Release(amount)
	return true
}

// A reservation is what one request holds of a quota. With no quota, it is unlimited.
type reservation struct {
	quota  *quota
	amount int64
}

// grow waits until the reservation is at least total.
func (r *reservation) grow(ctx context.Context, total int64) error {
	if r.tryGrow(total) {
		return nil
	}
	r.quota.waiting.Add(1)
	defer r.quota.waiting.Add(-1)
	err := r.quota.sem.Acquire(ctx, total-r.amount)
	if err == nil {
		r.amount = total
	}
	return err
}

func (r *reservation) tryGrow(total int64) bool {
	if r.quota == nil || total <= r.amount {
		return true
	}
	if !r.quota.sem.TryAcquire(total - r.amount) {
		return false
	}
	r.amount = total
	return true
}

// growOrOverflow waits until either the reservation is at least total, or overflow is held instead of it.
func (r *reservation) growOrOverflow(ctx context.Context, total int64, overflow *reservation) error {
	race, endRace := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		defer endRace()
		_ = overflow.grow(race, 1)
	})
	err := r.grow(race, total)
	endRace()
	wg.Wait()
	if overflow.amount == 0 {
		return err
	}
	r.release()
	return nil
}

// shrink releases what the reservation has beyond total.
func (r *reservation) shrink(total int64) {
	if r.amount > total {
		r.quota.sem.Release(r.amount - total)
		r.amount = total
	}
}

func (r *reservation) release() { r.shrink(0) }

// A request is a frame, and what has been reserved for it.
type request struct {
	frame []byte
	// peer is true if another node sent the request.
	peer bool
	// queued, if set, is to be closed once the reply has been queued.
	queued chan struct{}
	// memoryReleased is set once the request no longer counts against its connection's memory.
	memoryReleased bool

	bytes, overflow, call, reply, replyOverflow, elements reservation
}

// newRequest returns a request that is bound by the quotas for its kind of connection.
func (s *session) newRequest() *request {
	q, peer := &s.server.quotas, s.conn.IsPeer()
	switch {
	case peer:
		if s.peerQuotas == nil {
			s.peerQuotas = new(s.server.peerQuotas)
			s.peerQuotas.overflow, s.peerQuotas.replyOverflow = newQuota(1), newQuota(1)
		}
		q = s.peerQuotas
	case !s.conn.Authenticated():
		q = &s.server.unauthenticatedQuotas
	}
	return &request{
		peer:          peer,
		replyOverflow: reservation{quota: q.replyOverflow},
		bytes:         reservation{quota: q.bytes},
		overflow:      reservation{quota: q.overflow},
		call:          reservation{quota: q.calls},
		reply:         reservation{quota: q.replies},
		elements:      reservation{quota: q.elements},
	}
}

func (r *request) cost() int64 { return int64(len(r.frame) + callOverhead) }

// reserveBytes waits until the frame may grow to size. A request that is a node's, or already holds some bytes, takes
// the overflow instead if that is free first.
func (r *request) reserveBytes(ctx context.Context, size int64) error {
	if r.overflow.amount > 0 || r.bytes.tryGrow(size) {
		return nil
	}
	if r.bytes.amount == 0 && !r.peer {
		return r.bytes.grow(ctx, size)
	}
	return r.bytes.growOrOverflow(ctx, size, &r.overflow)
}

// ReserveElements implements wire.ElementQuota. It fails instead of waiting, because requests that each held some
// elements while they waited for more could deadlock.
func (r *request) ReserveElements(total int) bool {
	return r.elements.tryGrow(int64(total - guaranteedElements))
}

func (r *request) release() {
	for _, held := range [...]*reservation{&r.bytes, &r.overflow, &r.call, &r.reply, &r.replyOverflow, &r.elements} {
		held.release()
	}
}

// A framePool recycles request frames, by powers of two.
type framePool [32]sync.Pool

const (
	// minPooledFrame is the size below which a frame is cheaper to allocate than to pool.
	minPooledFrame = 16 << 10
	// maxPooledFrame is enough for the requests of ordinary messages. A pooled frame may take twice the memory that is
	// reserved for it, and takes it for a while after its request has ended.
	maxPooledFrame = 2 << 20
)

func isPooled(size int) bool { return minPooledFrame <= size && size <= maxPooledFrame }

func (p *framePool) get(size int) []byte {
	if !isPooled(size) {
		return make([]byte, size)
	}
	class := bits.Len(uint(size - 1))
	if frame, ok := p[class].Get().(*[]byte); ok {
		return (*frame)[:size]
	}
	return make([]byte, size, 1<<class)
}

func (p *framePool) put(frame []byte) {
	if isPooled(len(frame)) {
		p[bits.Len(uint(len(frame)-1))].Put(&frame)
	}
}

const (
	// monitorInterval is how often each session is checked. The timeouts count these ticks and not the clock, so
	// that a pause of the server does not look like the client's.
	monitorInterval = 500 * time.Millisecond

	// A frame that is being read or written must move by chunkBytes in each stallTimeout, or in each
	// contendedStallTimeout while other connections wait for what it holds.
	chunkBytes            = 256 << 10
	stallTimeout          = 30 * time.Second
	contendedStallTimeout = 2 * time.Second
)

// monitor checks every session in each monitorInterval, until ctx ends. One goroutine does that for all of them, since
// a timer for each would be most of what an idle connection costs.
func (s *Server) monitor(ctx context.Context) {
	for backoff.Sleep(ctx, backoff.UntilTick(monitorInterval)) {
		endHolds := s.endHolds.Swap(false)
		s.mu.Lock()
		for session := range s.sessions {
			session.check()
			session.holder.tick(session.out, endHolds)
		}
		s.mu.Unlock()
	}
}

// checks is what a session remembers from one check to the next. Only the monitor uses it.
type checks struct {
	age, idle       time.Duration
	lastActive      time.Time
	largeFramesRead int64
	// A refused client is given one whole interval in which to read why.
	wasRefused bool
}

// check cancels the connection if its client holds what it does not use. It also sends unsolicited replies while the
// reader is busy, so that the client knows the server to be alive. It does not block.
func (s *session) check() {
	c := &s.checks
	if s.pinged.Load() && s.busy.Load() && !s.pongQueued.Swap(true) {
		s.out.Put(pong(wire.Unsolicited), func() { s.pongQueued.Store(false) })
	}
	c.idle += monitorInterval
	lastActive := s.conn.LastActive()
	if s.conn.InProgress() > 0 || s.reading.running.Load() || lastActive.After(c.lastActive) {
		c.idle, c.lastActive = 0, lastActive
	}
	// A frame that waits for memory is not stalled while those ahead of it are being read.
	if read := s.server.largeFramesRead.Load(); read != c.largeFramesRead && s.busy.Load() {
		c.largeFramesRead = read
		s.reading.progressed.Store(true)
	}
	stalled := s.stalled(s.reading.tick(), s.writing.tick(), s.waiting.tick())
	switch {
	case c.wasRefused:
		s.conn.Cancel(netserve.Refused)
	case s.conn.IsPeer(): // A node's connection has no timeouts.
	case !s.conn.Authenticated() && c.age >= netserve.AuthTimeout:
		s.conn.Cancel(netserve.Unauthenticated)
	case c.idle >= netserve.IdleTimeout:
		s.conn.Cancel(netserve.Idle)
	case stalled:
		s.conn.Cancel(netserve.Stalled)
	}
	c.wasRefused = s.conn.Refused()
	c.age += monitorInterval
}

// stalled reports whether a read, a write or a waiting call has made no progress for too long.
func (s *session) stalled(reading, writing, waiting time.Duration) bool {
	q := &s.server.quotas
	return max(reading, writing) >= stallTimeout ||
		reading >= contendedStallTimeout && s.holdsPartialFrame.Load() && q.bytes.contended() ||
		waiting >= contendedStallTimeout && (q.bytes.contended() || q.calls.contended()) ||
		waiting >= contendedStallTimeout && !q.elements.hasFree(limits.FrameElements) ||
		writing >= contendedStallTimeout && (q.bytes.contended() || q.calls.contended() || q.replies.contended())
}

// A stallTimer measures how long a read or a write has made no progress, without reading the clock for each.
type stallTimer struct {
	running, progressed atomic.Bool
	stalledFor          time.Duration
}

// start starts the timer from zero, whether or not it is running.
func (t *stallTimer) start() {
	t.progressed.Store(true)
	t.running.Store(true)
}

func (t *stallTimer) stop() { t.running.Store(false) }

// tick is called once in each monitorInterval, and returns how long the stall has lasted.
func (t *stallTimer) tick() time.Duration {
	t.stalledFor += monitorInterval
	if !t.running.Load() || t.progressed.Swap(false) {
		t.stalledFor = 0
	}
	return t.stalledFor
}
