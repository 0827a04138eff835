package client

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// A JobID names a job by its message's place in the queue's topic. A dead letter and a redriven job keep theirs.
type JobID struct {
	Partition int
	Offset    int64
}

// String returns "PARTITION:OFFSET".
func (id JobID) String() string { return fmt.Sprintf("%d:%d", id.Partition, id.Offset) }

// ParseJobID reverses JobID.String.
func ParseJobID(text string) (JobID, error) {
	before, after, _ := strings.Cut(text, ":")
	partition, partitionErr := strconv.ParseUint(before, 10, 31)
	offset, offsetErr := strconv.ParseUint(after, 10, 63)
	if partitionErr != nil || offsetErr != nil {
		return JobID{}, errs.New(ErrInvalid, "%q is not a job; want PARTITION:OFFSET, such as 0:42", text)
	}
	return JobID{int(partition), int64(offset)}, nil
}

// A JobState says what has become of a job that has been tried and is not done.
type JobState string

// A job is with a worker, waits for a retry, is being dead-lettered, or is a dead letter that has not been redriven.
const (
	JobLeased   JobState = "leased"
	JobRetrying JobState = "retrying"
	JobDying    JobState = "dying"
	JobDead     JobState = "dead"
)

var jobStates = map[brokerapi.JobState]JobState{
	brokerapi.JobState_LEASED: JobLeased, brokerapi.JobState_RETRYING: JobRetrying,
	brokerapi.JobState_DYING: JobDying, brokerapi.JobState_DEAD: JobDead,
}

// A JobSummary is a job as an operator sees it.
type JobSummary struct {
	ID JobID
	// Key is cut to 1,024 bytes. It is nil if the message has none, or has been lost.
	Key   []byte
	State JobState
	// Failures is how many attempts have failed, and Reason is why the last did. While over 10,000 jobs wait for a retry,
	// only the reasons that many share are kept.
	Failures int
	Reason   string
	// Worker has the job while it is leased, and is empty if that is not known.
	Worker  string
	RetryIn time.Duration
}

// A JobFilter selects jobs. The zero value selects the first 100.
type JobFilter struct {
	// State, unless it is empty, selects the jobs in that state.
	State JobState
	// Key, unless it is nil, selects the jobs with that key.
	Key   []byte
	Limit int
}

// ListJobs returns a queue's jobs that have been tried and are not done: by partition and offset, and then the dead
// letters and redriven jobs, oldest first. A long list is no snapshot, since it is read in parts.
func (c *Client) ListJobs(ctx context.Context, queue string, filter JobFilter) (jobs []JobSummary, _ error) {
	request := brokerapi.ListJobsRequest{Queue: queue, Key: filter.Key}
	for encoded, state := range jobStates {
		if state == filter.State {
			request.State = &encoded
		}
	}
	if filter.Limit < 0 || filter.State != "" && request.State == nil {
		return nil, errs.New(ErrInvalid, "jobs cannot be listed with state %q and limit %d", filter.State, filter.Limit)
	}
	for limit := cmp.Or(filter.Limit, 100); ; {
		request.Limit = int32(min(limit-len(jobs), limits.NamedJobs))
		var page *brokerapi.JobPage
		err := c.conn.Call(ctx, func(ctx context.Context, b brokerClient) (err error) {
			page, err = b.ListJobs(ctx, new(request))
			return err
		})
		if err != nil {
			return nil, err
		}
		for _, job := range page.Jobs {
			jobs = append(jobs, jobSummaryFrom(job))
		}
		if request.Start = page.Following; request.Start == nil || len(jobs) >= limit {
			return jobs, nil
		}
	}
}

func jobSummaryFrom(j *brokerapi.JobSummary) JobSummary {
	return JobSummary{
		ID: JobID{int(j.ID.Partition), j.ID.Offset}, Key: j.Key, State: jobStates[j.State],
		Failures: int(j.Failures), Reason: j.Reason, Worker: j.Worker, RetryIn: milliseconds(j.RetryInMs),
	}
}

// RetryJobs makes due now 1 to 1,000 jobs that wait for a retry. If any of them does not, it fails with ErrJobNotFound
// and changes none.
func (c *Client) RetryJobs(ctx context.Context, queue string, jobs ...JobID) error {
	return c.changeJobs(ctx, queue, brokerapi.JobAction_RETRY, jobs)
}

// DiscardJobs drops 1 to 1,000 jobs for good, dead letters too, and lets their keys go on. A worker that has one loses
// its lease, and the key waits until that worker has answered or the lease has expired. If any of them is done or does
// not exist, it fails with ErrJobNotFound and drops none.
func (c *Client) DiscardJobs(ctx context.Context, queue string, jobs ...JobID) error {
	return c.changeJobs(ctx, queue, brokerapi.JobAction_DISCARD, jobs)
}

// RedriveJobs is RedriveQueue for 1 to 1,000 dead letters. If any of them is not dead, it fails with ErrJobNotFound and
// redrives none.
func (c *Client) RedriveJobs(ctx context.Context, queue string, jobs ...JobID) error {
	return c.changeJobs(ctx, queue, brokerapi.JobAction_REDRIVE, jobs)
}

func (c *Client) changeJobs(ctx context.Context, queue string, action brokerapi.JobAction, jobs []JobID) error {
	if len(jobs) < 1 || len(jobs) > limits.NamedJobs {
		return errs.New(ErrInvalid, "one call changes 1 to %d jobs; got %d", limits.NamedJobs, len(jobs))
	}
	ids := make([]*brokerapi.JobId, len(jobs))
	for i, job := range jobs {
		if job.Partition < 0 || job.Partition > math.MaxInt32 {
			return errs.New(ErrInvalid, "%v is not a job", job)
		}
		ids[i] = &brokerapi.JobId{Partition: int32(job.Partition), Offset: job.Offset}
	}
	change := func(ctx context.Context, a *brokerapi.AdminClient, id int64, call *brokerapi.Call) error {
		return a.ChangeJobs(ctx, queue, id, action, ids, call)
	}
	return c.changeQueue(ctx, queue, change)
}
