package client_test

import (
	"errors"
	"sync"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestEveryConcurrentFlushReportsAMessageThatWasNotStored(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{Timeout: shortTimeout}), client.ProducerConfig{})
	f.answerInstead(always, refusing(brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES))
	var callers sync.WaitGroup
	for _, value := range numbers(0, 8) {
		callers.Go(func() {
			err := errors.Join(p.SendAsync(f.ctx, text(value), nil), p.Flush(f.ctx))
			if !errors.Is(err, client.ErrNotStored) {
				t.Errorf("the sender of message %s was told %v", value, err)
			}
		})
	}
	callers.Wait()
	f.wantValues(f.stored())
}

func TestFlushAndCloseAreNotNilAfterAnotherFlushHasReportedAFailure(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{})
	refuseOne := func() {
		f.answerInstead(always, refusing(brokerapi.ErrorCode_TOO_LARGE))
		f.check(p.SendAsync(f.ctx, text("refused"), nil))
		wantError(t, p.Flush(f.ctx), client.ErrNotStored, client.ErrTooLarge)
		f.heal()
	}
	refuseOne()
	f.send(p, "stored")
	wantError(t, p.Flush(f.ctx), client.ErrFailedEarlier)
	refuseOne()
	err := p.Close(f.ctx)
	wantError(t, err, client.ErrFailedEarlier)
	wantText(t, err, "refused by the test")
	f.wantValues(f.stored(), "stored")
}
