package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/spawn"
)

const (
	// keyVariableBytes is well within the 128 KiB that Linux allows a variable.
	keyVariableBytes = 64 << 10
	// pipeWait bounds the wait for pipes that a command has left to its children.
	pipeWait = time.Second
)

func newQueueWork() *cobra.Command {
	cmd := command("work QUEUE... -- COMMAND...", "Run a command for each of a queue's jobs",
		"The command gets the value on its standard input, and QUIRE_KEY, QUIRE_QUEUE,",
		"QUIRE_TOPIC, QUIRE_PARTITION, QUIRE_OFFSET and QUIRE_ATTEMPT. Exit 0 acks the job, and",
		"anything else retries it. SIGINT or SIGTERM lets the running commands finish.",
		"Several queues are in order of priority: each job comes from the first that has one.")
	cmd.Example = `  quire queue work mail -- ./send-mail
  quire queue work urgent mail --concurrency 8 -- sh -c 'echo "$QUIRE_QUEUE: $(cat)"'`
	cmd.Args = checkWorkArgs
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		if _, unknown := errors.AsType[*pflag.NotExistError](err); unknown && cmd.Flags().NArg() > 1 {
			return checkWorkArgs(cmd, cmd.Flags().Args())
		}
		return err
	})
	concurrency := 1
	cmd.Flags().Var(number{&concurrency, 1, limits.Jobs}, "concurrency", "how many commands run at once")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		dash := cmd.ArgsLenAtDash()
		return work(ctx, c, args[:dash], concurrency, args[dash:])
	})
	queues := cmd.ValidArgsFunction
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		// Cobra adds a "--" of its own when it completes, so the flags cannot tell whether the user has typed one.
		if slices.Contains(os.Args, "--") {
			return nil, cobra.ShellCompDirectiveDefault
		}
		return queues(cmd, args, prefix)
	}
	return cmd
}

// checkWorkArgs requires the dashes, without which the command's flags would be taken for quire's.
func checkWorkArgs(cmd *cobra.Command, args []string) error {
	switch dash := cmd.ArgsLenAtDash(); {
	case len(args) == 0 || dash == 0:
		return usagef("QUEUE is missing")
	case len(args) == 1 || len(args) == dash:
		return usagef("COMMAND is missing; give it after --")
	case dash < 0:
		return usagef("unexpected argument %q; give the command after --", args[1])
	}
	for _, queue := range args[:cmd.ArgsLenAtDash()] {
		if err := limits.CheckName("queue", queue); err != nil {
			return err
		}
	}
	return nil
}

func work(ctx context.Context, c *connection, queues []string, concurrency int, argv []string) error {
	if _, err := exec.LookPath(argv[0]); err != nil {
		return fmt.Errorf("cannot run the command: %w", err)
	}
	working, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	cfg := client.WorkerConfig{Concurrency: concurrency, Drain: true, OnWait: c.explainWait, OnSettled: reportJob}
	err := c.WorkQueues(working, queues, cfg, func(lease context.Context, job client.Job) error {
		err := runJob(lease, argv, job)
		if _, fatal := errors.AsType[fatalError](err); fatal {
			stop(err)
			return client.ErrUntried
		}
		// A service manager may send its signal to the commands too.
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && !exit.Exited() && ctx.Err() != nil {
			return client.ErrUntried
		}
		return err
	})
	if fatal, ok := errors.AsType[fatalError](context.Cause(working)); ok {
		return fatal
	}
	if errors.Is(err, context.Canceled) {
		return nil
	}
	if len(queues) == 1 {
		err = c.suggestQueue(err, queues[0])
	}
	return invalidAsUsage(err)
}

// reportJob warns of a job that did not end in a confirmed ack.
func reportJob(job client.Job, result, err error) {
	which := fmt.Sprintf("queue %s, partition %d offset %d, attempt %d", job.Queue, job.Partition, job.Offset, job.Attempt)
	switch {
	case errors.Is(result, client.ErrUntried):
	case result != nil:
		warnf("%s failed: %v", which, result)
	case err != nil:
		warnf("%s succeeded, but may be done again: %v", which, err)
	}
}

// A fatalError is no fault of a job's, and would fail every other job too.
type fatalError struct{ error }

// runJob runs a command for a job, and returns why it failed. If the lease ends or the job times out first, it kills
// the command and its children, since another worker may have the job.
func runJob(lease context.Context, argv []string, job client.Job) error {
	var stderr lastLine
	cmd := exec.CommandContext(lease, argv[0], argv[1:]...)
	cmd.Env = jobEnvironment(job)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(job.Value), os.Stdout, &stderr
	cmd.WaitDelay = pipeWait
	// A process group of its own also keeps the terminal's interrupt from the command.
	cmd.SysProcAttr = cmp.Or(spawn.DieWithParent(), new(syscall.SysProcAttr))
	cmd.SysProcAttr.Setpgid = true
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }

	switch err := cmd.Run(); {
	case cmd.ProcessState != nil && cmd.ProcessState.Success():
		return nil
	case lease.Err() != nil:
		return fmt.Errorf("%w, so the command was ended", context.Cause(lease))
	case cmd.ProcessState == nil:
		return fatalError{fmt.Errorf("cannot run the command: %w", err)}
	case stdio.IsClosed(os.Stdout):
		return fatalError{errors.New("standard output is closed")}
	case stderr.String() != "":
		return fmt.Errorf("%w: %s", err, &stderr)
	default:
		return err
	}
}

// jobEnvironment leaves unset a key that no variable can hold. Part of it would pass for another key.
func jobEnvironment(job client.Job) []string {
	env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "QUIRE_KEY=") })
	if len(job.Key) <= keyVariableBytes && !slices.Contains(job.Key, 0) {
		env = append(env, "QUIRE_KEY="+string(job.Key))
	} else {
		warnf("partition %d offset %d: QUIRE_KEY is unset, since the key has a NUL or is over 64KiB",
			job.Partition, job.Offset)
	}
	return append(env, "QUIRE_QUEUE="+job.Queue, "QUIRE_TOPIC="+job.Topic, fmt.Sprint("QUIRE_PARTITION=", job.Partition),
		fmt.Sprint("QUIRE_OFFSET=", job.Offset), fmt.Sprint("QUIRE_ATTEMPT=", job.Attempt))
}

// A lastLine passes a command's standard error on, and keeps the start of the last line that is not blank.
type lastLine struct{ ended, current string }

func (l *lastLine) Write(data []byte) (int, error) {
	_, _ = os.Stderr.Write(data) // A job does not fail for want of a log.
	for line := range bytes.Lines(data) {
		l.current += string(line[:min(len(line), limits.ReasonBytes-len(l.current))])
		if line[len(line)-1] == '\n' {
			l.ended, l.current = l.String(), ""
		}
	}
	return len(data), nil
}

func (l *lastLine) String() string { return cmp.Or(strings.TrimSpace(l.current), l.ended) }
