package rpc

import (
	"context"
	"sync/atomic"
)

type callerKey struct{}

// A Caller is what is known of whoever is at the other end of a connection.
type Caller struct {
	// Node says that it has proved, by its certificate, to be one of the cluster's nodes.
	Node bool
	// Token is the hash of the token that it has presented. Handlers set and judge it.
	Token atomic.Pointer[[32]byte]

	admitted atomic.Bool
}

// Admit notes that the caller has shown good credentials, and so is no stranger.
func (c *Caller) Admit() { c.admitted.Store(true) }

// CallerOf returns the caller of a handler's context, or nil.
func CallerOf(ctx context.Context) *Caller {
	caller, _ := ctx.Value(callerKey{}).(*Caller)
	return caller
}

// WithCaller returns a context for calling a handler on someone's behalf.
func WithCaller(ctx context.Context, caller *Caller) context.Context {
	return context.WithValue(ctx, callerKey{}, caller)
}
