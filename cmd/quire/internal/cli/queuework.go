package cli

import (
	"context"
	"errors"
	"fmt"
	"os/exec"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
)

func newQueueWork() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "work QUEUE -- COMMAND...",
		Short: "Run a command for each of a queue's jobs",
		Example: `  quire queue work mail -- ./send-mail
  quire queue work mail --concurrency 8 -- sh -c 'echo "$QUIRE_KEY: $(cat)"'`,
		Args: queueAndCommand,
	}
	cmd.Long = cmd.Short + `.

The command gets the value on its standard input, and QUIRE_KEY, QUIRE_TOPIC,
QUIRE_PARTITION, QUIRE_OFFSET and QUIRE_ATTEMPT. Exit 0 acks the job, and anything
else retries it. SIGINT or SIGTERM lets the running commands finish.`
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		if _, unknown := errors.AsType[*pflag.NotExistError](err); unknown && cmd.Flags().NArg() > 1 {
			return queueAndCommand(cmd, cmd.Flags().Args())
		}
		return err
	})
	concurrency := 1
	cmd.Flags().Var(number{&concurrency, 1, limits.Jobs}, "concurrency", "how many commands run at once")
	connectQueue(cmd, func(ctx context.Context, c *connection, args []string) error {
		return work(ctx, c, args[0], concurrency, args[1:])
	})
	queues := cmd.ValidArgsFunction
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveDefault
		}
		return queues(cmd, args, prefix)
	}
	return cmd
}

// queueAndCommand insists on the dashes, without which the command's flags would be taken for quire's.
func queueAndCommand(cmd *cobra.Command, args []string) error {
	switch dash := cmd.ArgsLenAtDash(); {
	case len(args) == 0 || dash == 0:
		return usagef("QUEUE is missing")
	case len(args) == 1:
		return usagef("COMMAND is missing; give it after --")
	case dash != 1:
		return usagef("unexpected argument %q; give the command after --", args[1])
	}
	return nil
}

func work(ctx context.Context, c *connection, queue string, concurrency int, command []string) error {
	if _, err := exec.LookPath(command[0]); err != nil {
		return fmt.Errorf("cannot run the command: %w", err)
	}
	working, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	cfg := client.WorkerConfig{Concurrency: concurrency, Drain: true, OnWait: c.explainWait, OnSettled: reportJob}
	err := c.Work(working, queue, cfg, func(lease context.Context, job client.Job) error {
		err := runJob(lease, command, job)
		if _, unfit := errors.AsType[unfitError](err); unfit {
			stop(err)
			return client.ErrUntried
		}
		// A service manager may send its signal to the commands too.
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && !exit.Exited() && ctx.Err() != nil {
			return client.ErrUntried
		}
		return err
	})
	if unfit, ok := errors.AsType[unfitError](context.Cause(working)); ok {
		return unfit
	}
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return c.suggestQueue(err, queue)
}

// reportJob tells of a job that did not end in a confirmed ack.
func reportJob(job client.Job, result, err error) {
	which := fmt.Sprintf("partition %d offset %d, attempt %d", job.Partition, job.Offset, job.Attempt)
	switch {
	case errors.Is(result, client.ErrUntried):
	case result != nil:
		warnf("%s failed: %v", which, result)
	case err != nil:
		warnf("%s succeeded, but may be done again: %v", which, err)
	}
}
