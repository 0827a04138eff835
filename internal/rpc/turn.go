package rpc

import "context"

type turnKey struct{}

// A turn is what a handler holds of its connection. Only the handler's own
// goroutine uses it.
type turn struct {
	// pass starts another reader.
	pass   func()
	passed bool
	// bulky is where the call has put a token, if it has.
	bulky chan struct{}
	// reply goes with the token, and is of all the server's.
	reply *loan
}

// takeToken gives up when ctx ends, since the reply will then not be kept.
func (t *turn) takeToken(ctx context.Context, bulky chan struct{}) bool {
	select {
	case bulky <- struct{}{}:
		t.bulky = bulky
		return t.reply.raise(ctx, 1) == nil
	case <-ctx.Done():
		return false
	}
}

// Release lets the connection go on to its next request. An ordered handler
// calls it, from its own goroutine, once its work is queued. Elsewhere, and the
// second time, it does nothing.
func Release(ctx context.Context) {
	if t, ok := ctx.Value(turnKey{}).(*turn); ok && !t.passed {
		t.passed = true
		t.pass()
	}
}

// Park lets another bulky call run for as long as wait does. A bulky handler
// calls it, from its own goroutine, while it holds nothing large.
func Park(ctx context.Context, wait func()) {
	if t, ok := ctx.Value(turnKey{}).(*turn); ok && t.bulky != nil {
		bulky := t.bulky
		<-bulky
		t.bulky = nil
		t.reply.repay()
		defer t.takeToken(ctx, bulky)
	}
	wait()
}
