// Quire is the message queue's one binary: its servers, and the commands that use and inspect a cluster. Run "quire
// help" for the list.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/quire-mq/quire/cmd/quire/internal/cli"
)

func main() {
	// The first signal asks for a clean stop; a later one ends the process at once. Those close behind it do not count,
	// since timeout(1) sends each twice.
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, func() { time.AfterFunc(250*time.Millisecond, stop) })
	// With this a closed pipe is a write error, which each command can judge.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	os.Exit(cli.Run(ctx, os.Args[1:]))
}
