package cli

// This file has the commands that list and change a queue's jobs.

import (
	"context"
	"math"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
)

const jobHelp = "A JOB is PARTITION:OFFSET in the queue's topic, as queue jobs shows it."

func newQueueJobs() *cobra.Command {
	cmd := command("jobs QUEUE", "List a queue's jobs that are leased, wait for a retry, or are dead")
	cmd.Example = `  quire queue jobs shipping --state dead
  quire queue jobs shipping --key customer-17 --json`
	filter := client.JobFilter{Limit: 100}
	choiceFlag(cmd, &filter.State, "state", map[string]client.JobState{
		"leased": client.JobLeased, "retrying": client.JobRetrying, "dead": client.JobDead,
	}, "list only the jobs in this state")
	key := cmd.Flags().String("key", "", "list only the jobs with this `KEY`")
	cmd.Flags().Var(number{&filter.Limit, 1, math.MaxInt32}, "limit", "the most jobs to list")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if cmd.Flags().Changed("key") {
			filter.Key = append([]byte{}, *key...)
		}
		limit := filter.Limit
		filter.Limit++ // The extra job shows whether the list goes on.
		jobs, err := c.ListJobs(ctx, args[0], filter)
		if err != nil {
			return c.suggestQueue(err, args[0])
		}
		if len(jobs) > limit {
			defer warnf("there are more than %s; raise --limit to list them", counted(limit, "job"))
		}
		return show(jobList(convert(jobs[:min(len(jobs), limit)], summarizeJob)))
	})
	return cmd
}

func newQueueRetry() *cobra.Command {
	cmd := command("retry QUEUE JOB...", "Retry jobs now, without waiting for their backoff", jobHelp)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		return changeJobs(ctx, c, args, c.RetryJobs, "made %s of queue %s due now")
	})
	return cmd
}

func newQueueDiscard() *cobra.Command {
	cmd := command("discard QUEUE JOB...", "Drop jobs for good, dead letters too, and let their keys go on", jobHelp)
	ignoredYesFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		return changeJobs(ctx, c, args, c.DiscardJobs, "discarded %s of queue %s")
	})
	return cmd
}

func newQueueRedrive() *cobra.Command {
	cmd := command("redrive QUEUE [JOB...]", "Return a queue's dead letters to it, with all their attempts anew",
		"With no JOB, all of them are returned.", jobHelp)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if len(args) > 1 {
			return changeJobs(ctx, c, args, c.RedriveJobs, "returned %s to queue %s")
		}
		count, err := c.RedriveQueue(ctx, args[0])
		if err != nil {
			return c.suggestQueue(err, args[0])
		}
		return sayf("returned %s to queue %s", counted(count, "dead letter"), args[0])
	})
	return cmd
}

// changeJobs makes a change to the jobs that follow a queue's name, and says so with a format that takes both.
func changeJobs(
	ctx context.Context, c *connection, args []string,
	change func(context.Context, string, ...client.JobID) error, format string,
) error {
	var jobs []client.JobID
	seen := make(map[client.JobID]bool)
	for _, arg := range args[1:] {
		job, err := client.ParseJobID(arg)
		if err != nil {
			return usageError{err}
		}
		if !seen[job] {
			seen[job], jobs = true, append(jobs, job)
		}
	}
	if err := change(ctx, args[0], jobs...); err != nil {
		return invalidAsUsage(c.suggestQueue(err, args[0]))
	}
	return sayf(format, counted(len(jobs), "job"), args[0])
}

func newQueuePurge() *cobra.Command {
	cmd := command("purge QUEUE", "Drop all of a queue's jobs that are not done and not dead",
		"The topic keeps the messages. Those that are stored later are worked on as usual.")
	confirm := confirmFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := confirm("Drop all the unfinished jobs of queue " + args[0] + "?"); err != nil {
			return err
		}
		if err := c.PurgeQueue(ctx, args[0]); err != nil {
			return err
		}
		return sayf("purged queue %s", args[0])
	})
	return cmd
}

// A jobSummary's Key is null if there is none, or if it is not UTF-8 and so is in KeyBase64.
type jobSummary struct {
	Job            string          `json:"job"`
	Key            *string         `json:"key"`
	KeyBase64      []byte          `json:"key_base64,omitempty"`
	State          client.JobState `json:"state"`
	Failures       int             `json:"failures"`
	Reason         string          `json:"reason"`
	Worker         string          `json:"worker"`
	RetryInSeconds float64         `json:"retry_in_seconds"`
	label          string
}

func summarizeJob(j client.JobSummary) jobSummary {
	s := jobSummary{
		Job: j.ID.String(), State: j.State, Failures: j.Failures, Reason: j.Reason, Worker: j.Worker,
		RetryInSeconds: seconds(j.RetryIn), label: string(j.Key),
	}
	s.Key, s.KeyBase64 = textOrBase64(j.Key)
	return s
}

// textOrBase64 returns a key as text if it is UTF-8, and else as bytes, which JSON shows in base64.
func textOrBase64(key []byte) (*string, []byte) {
	if key == nil || !utf8.Valid(key) {
		return nil, key
	}
	return new(string(key)), nil
}

type jobList []jobSummary

func (l jobList) text(p *page) {
	p.row("JOB", "KEY", "STATE", "WORKER", "RETRY-IN", "FAILURES", "REASON")
	for _, j := range l {
		p.row(j.Job, j.label, j.State, j.Worker, optionalSeconds(j.RetryInSeconds), j.Failures, j.Reason)
	}
}
