package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
)

// progressInterval spaces the lines that only count down, so a long drain's log
// stays short.
const progressInterval = time.Second

func newClusterMove() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "move TOPIC PARTITION --to BROKER_ADDR",
		Short: "Hand a partition to another broker, copying no messages",
		Args:  takes("TOPIC", "PARTITION"), ValidArgsFunction: cobra.NoFileCompletions,
	}
	to := cmd.Flags().String("to", "", "the broker's `ADDR`, as cluster status shows it")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := topicNames(cmd, args[:1]); err != nil {
			return err
		}
		var partition int
		if err := (number{&partition, 0, limits.Partitions - 1}).Set(args[1]); err != nil {
			return usagef("PARTITION is %q: %w", args[1], err)
		}
		if *to == "" {
			return usagef("--to is required")
		}
		if err := c.MovePartition(ctx, args[0], partition, *to); err != nil {
			return err
		}
		return sayf("partition %d of %s is served by %s", partition, args[0], *to)
	})
	return cmd
}

func newClusterDrain() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain ADDR",
		Short: "Empty a node, and return when it is safe to stop for good",
		Args:  takes("ADDR"), ValidArgsFunction: cobra.NoFileCompletions,
	}
	cmd.Long = cmd.Short + ".\n\nThe drain goes on if this command is interrupted; run it again to wait. --timeout\nbounds the time without an answer from the cluster, not the drain."
	cancel := cmd.Flags().Bool("cancel", false, "let a draining node take work again")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if *cancel {
			if err := c.CancelDrain(ctx, args[0]); err != nil {
				return err
			}
			return sayf("%s is in service; any drain of it is cancelled", args[0])
		}
		return drain(ctx, c, args[0])
	})
	return cmd
}

func drain(ctx context.Context, c *connection, node string) error {
	var (
		last    client.DrainProgress
		shownAt time.Time
	)
	err := c.Drain(ctx, node, func(p client.DrainProgress) {
		if p.Note != last.Note || time.Since(shownAt) >= progressInterval {
			warnf("%s", describeProgress(p))
			shownAt = time.Now()
		}
		last = p
	})
	switch {
	case err == nil:
		return sayf("%s %s is drained, and safe to stop for good", last.Role, last.Address)
	case ctx.Err() != nil && last.ID != "":
		return fmt.Errorf("interrupted, but %s goes on draining; run this again to wait, or with --cancel", node)
	}
	return err
}

func describeProgress(p client.DrainProgress) string {
	text := "draining " + p.Role + " " + p.Address
	switch p.Role {
	case "broker":
		text += fmt.Sprintf(": %s left", counted(p.Remaining, "partition"))
	case "bookie":
		text += fmt.Sprintf(": %s left, %s", counted(p.Remaining, "ledger"), humanize.IBytes(uint64(p.RemainingBytes)))
	}
	if p.Note != "" {
		text += "; " + p.Note
	}
	return text
}

func newClusterForget() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget ADDR|ID",
		Short: "Declare a dead bookie or metastore node gone for ever",
		Args:  takes("ADDR|ID"), ValidArgsFunction: cobra.NoFileCompletions,
	}
	cmd.Long = cmd.Short + ".\n\nIt first lists the messages that only that node holds. They become gaps, and the\nnode's data directory is refused if it comes back."
	yes := cmd.Flags().BoolP("yes", "y", false, "do not ask first")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		dead, err := c.PreviewForget(ctx, args[0])
		if err != nil {
			return err
		}
		if err := showText(losses(dead)); err != nil {
			return err
		}
		if !*yes {
			if err := confirm(ctx, fmt.Sprintf("Forget %s %s for ever?", dead.Role, dead.Address)); err != nil {
				return err
			}
		}
		if err := c.Forget(ctx, dead); err != nil {
			return err
		}
		return sayf("forgot %s %s", dead.Role, dead.Address)
	})
	return cmd
}

type losses client.DeadNode

func (l losses) text(p *page) {
	if len(l.Losses) == 0 {
		p.linef("no messages would be lost with %s %s (id %s)", l.Role, l.Address, l.ID)
		return
	}
	p.linef("at most these offsets would be lost with %s %s (id %s):", l.Role, l.Address, l.ID)
	p.linef("")
	p.row("TOPIC", "PARTITION", "FIRST", "LAST")
	for _, gap := range l.Losses {
		p.row(gap.Topic, gap.Partition, gap.First, gap.Next-1)
	}
	p.linef("")
}
