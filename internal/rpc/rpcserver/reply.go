package rpcserver

// This file bounds the memory of replies. A call reserves bytes before it builds a large reply, and holds them until
// the reply has been written. It waits for bytes only while it holds none, so calls cannot deadlock over them.

import "context"

const (
	// ReplyShare is the least that a bulky call has reserved while it runs.
	ReplyShare = 2 << 20
	// maxReservedReply is the most that one reply counts for. Every quota of replies has at least that much.
	maxReservedReply = connBulkyCalls * ReplyShare
)

// TryReserveReply reports whether a call may hold a reply of size bytes, and reserves more for it if that needs no
// wait. The handler calls it from its own goroutine. Outside a handler it reports true.
func TryReserveReply(ctx context.Context, size int) bool {
	rd, ok := ctx.Value(readerKey{}).(*reader)
	return !ok || size <= smallFrame || rd.request.tryReserveReply(int64(size))
}

// ReserveReply waits until a call may hold a reply of size bytes. What the call had reserved is released for the wait,
// so it must first drop what it has built. The handler calls it from its own goroutine. It fails only if ctx ends.
func ReserveReply(ctx context.Context, size int) error {
	if TryReserveReply(ctx, size) {
		return nil
	}
	rd := ctx.Value(readerKey{}).(*reader)
	rd.request.releaseReply()
	return rd.reserveReply(ctx, int64(size))
}

// reserveReply waits for bytes, for a call that holds none. Only one of a connection's calls waits in the server's
// queue at a time, so connections take turns however many calls each has made.
func (rd *reader) reserveReply(ctx context.Context, size int64) error {
	r, turn := rd.request, rd.session.replyTurn
	if r.tryReserveReply(size) {
		return nil
	}
	if err := turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer turn.Release(1)
	if size = min(size, maxReservedReply); r.peer {
		return r.reply.growOrOverflow(ctx, size, &r.replyOverflow)
	}
	return r.reply.grow(ctx, size)
}

func (r *request) tryReserveReply(size int64) bool {
	return r.replyOverflow.amount > 0 || r.reply.tryGrow(min(size, maxReservedReply)) ||
		r.peer && r.replyOverflow.tryGrow(1)
}

// trimReply releases what a call has reserved beyond the size of its finished reply.
func (r *request) trimReply(size int) {
	if size <= smallFrame {
		r.releaseReply()
	} else {
		r.reply.shrink(max(int64(size), ReplyShare))
	}
}

func (r *request) releaseReply() {
	r.reply.release()
	r.replyOverflow.release()
}

// expectedReply returns what a bulky call reserves when it begins. That is somewhat more than the connection's last
// bulky reply, so that a client which reads large batches seldom has a reply built twice.
func (s *session) expectedReply() int64 {
	last := s.lastReply.Load()
	return max(last+last/16, ReplyShare)
}
