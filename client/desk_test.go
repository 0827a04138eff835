package client

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestNoJobsAreTakenWhileCallbacksAreFarBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDesk(1, time.Minute)
		d.addUntold(untoldBytes)
		room := make(chan int, 1)
		go func() { room <- d.awaitRoom() }()
		if synctest.Wait(); len(room) > 0 {
			t.Error("the worker asks for jobs")
		}
		d.addUntold(-untoldOverhead)
		<-room
	})
}
