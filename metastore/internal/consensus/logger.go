package consensus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
)

// A logger passes Raft's log to slog. Elections and absent peers are part of
// normal life, and the node reports on them itself, so most of it is for debugging.
type logger struct {
	hclog.Logger
	out *slog.Logger
}

func newLogger(out *slog.Logger) logger { return logger{hclog.NewNullLogger(), out} }

func (l logger) Info(msg string, args ...any) { l.log(slog.LevelDebug, msg, args) }
func (l logger) Warn(msg string, args ...any) { l.log(slog.LevelDebug, msg, args) }

func (l logger) Error(msg string, args ...any) {
	level := slog.LevelWarn
	switch msg {
	case "failed to make requestVote RPC", "failed to appendEntries to", "failed to heartbeat to",
		"failed to decode incoming command", "failed to flush response", "failed to accept connection",
		"peer has newer term, stopping replication", "failed to get log",
		"failed to commit logs", "failed to append to logs", "failed to persist vote":
		level = slog.LevelDebug
	case "failed to take snapshot":
		if slices.ContainsFunc(args, isTransient) {
			level = slog.LevelDebug
		}
	}
	l.log(level, msg, args)
}

// isTransient reports whether a logged value is an error that says only "not now".
func isTransient(value any) bool {
	err, _ := value.(error)
	return errors.Is(err, raft.ErrNothingNewToSnapshot) || errors.Is(err, raft.ErrLeadershipTransferInProgress) ||
		errors.Is(err, raft.ErrRaftShutdown)
}

func (l logger) With(args ...any) hclog.Logger { return newLogger(l.out.With(args...)) }

func (l logger) log(level slog.Level, msg string, args []any) {
	ctx := context.Background()
	if !l.out.Enabled(ctx, level) {
		return
	}
	// Values become text here, since some are Raft's live structures.
	attrs := make([]slog.Attr, 0, len(args)/2)
	for i := 0; i+1 < len(args); i += 2 {
		value := fmt.Sprint(args[i+1])
		if f, ok := args[i+1].(hclog.Format); ok {
			value = fmt.Sprintf(fmt.Sprint(f[0]), f[1:]...)
		}
		attrs = append(attrs, slog.String(fmt.Sprint(args[i]), value))
	}
	l.out.LogAttrs(ctx, level, "raft: "+msg, attrs...)
}
