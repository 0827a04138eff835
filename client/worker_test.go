package client_test

import (
	"context"
	"errors"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc"
)

func TestAWorkerIsToldWhetherItsAckMayHaveCounted(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ replyLost, leaseLost bool }{
		"a repeat is confirmed":  {replyLost: true},
		"a first try is refused": {leaseLost: true},
		"a repeat is refused":    {replyLost: true, leaseLost: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 1)
			_, err := f.client.CreateQueue(f.ctx, "jobs", client.QueueSettings{Topic: topic})
			f.check(err)
			f.fill(0, "job")
			lose := c.replyLost
			f.setTap(func(reply *frame) {
				var result brokerapi.BrokerSettleResult
				if !reply.isReply("settle") || rpc.Unmarshal(reply.body, &result) != nil || result.Error != nil {
					return
				}
				reply.edit(&result, func() {
					if reply.cut, lose = lose, false; c.leaseLost {
						result.Success = []*brokerapi.SettleFailure{{Error: &brokerapi.QuireError{Code: brokerapi.ErrorCode_LEASE_LOST}}}
					}
				})
			})
			ctx, cancel := context.WithCancel(f.ctx)
			defer cancel()
			told := errors.New("nothing")
			cfg := client.WorkerConfig{OnSettled: func(_ client.Job, _, err error) { told = err; cancel() }}
			_ = f.connect(client.Config{}).Work(ctx, "jobs", cfg, func(context.Context, client.Job) error { return nil })
			if (told == nil) == c.leaseLost || errors.Is(told, client.ErrLeaseLost) != c.leaseLost ||
				errors.Is(told, client.ErrOutcomeUnknown) != (c.replyLost && c.leaseLost) {
				t.Errorf("it was told %v", told)
			}
		})
	}
}
