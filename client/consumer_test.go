package client_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestHandlersErrorLeavesItsMessageUncommittedAndItComesAgain(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	c := f.consumer(f.client, client.ConsumerConfig{UntilEnd: true})
	var seen []client.Message
	broken := errors.New("broken")
	handle := func(_ context.Context, m client.Message) error {
		if seen = append(seen, m); len(seen) == 2 {
			return broken
		}
		return nil
	}
	wantError(t, c.Run(f.ctx, handle), broken)
	f.check(c.Commit(f.ctx))
	f.wantCursors(1)
	f.check(c.Run(f.ctx, handle))
	f.wantValues(seen, "a", "b", "b", "c")
	f.check(c.Close())
	f.wantCursors(3)
}

func TestLastMessageOfALoopIsCommittedOnlyIfMarkedOrFollowed(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	c := f.consumer(f.client, client.ConsumerConfig{})
	f.wantNext(c, "a", "b")
	f.check(c.Close())
	f.wantCursors(1)

	c = f.consumer(f.client, client.ConsumerConfig{})
	c.Mark(f.wantNext(c, "b"))
	f.check(c.Close())
	f.wantCursors(2)

	c = f.consumer(f.client, client.ConsumerConfig{})
	f.wantNext(c, "c")
	ended, cancel := context.WithCancel(f.ctx)
	cancel()
	_, err := c.Next(ended)
	wantError(t, err, context.Canceled)
	f.awaitCursors(3)
}

func TestManualConsumerCommitsOnlyWhatIsMarked(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c", "d")
	c := f.consumer(f.client, client.ConsumerConfig{Commit: client.CommitManual})
	first := f.wantNext(c, "a")
	f.wantNext(c, "b", "c")
	c.Mark(first)
	f.check(c.Commit(f.ctx))
	f.wantCursors(1)
	c.MarkAll()
	f.awaitCursors(3)
	if !c.Buffered() {
		t.Error("the last message is not buffered")
	}
	if f.wantNext(c, "d"); c.Buffered() {
		t.Error("more is buffered than was stored")
	}
	f.check(c.Close())
	f.wantCursors(3)
}

func TestCommitBeforeCommitsEachMessageFirstAndNeverRepeatsIt(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	c := f.consumer(f.client, client.ConsumerConfig{Commit: client.CommitBefore})
	broken := errors.New("broken")
	wantError(t, c.Run(f.ctx, func(context.Context, client.Message) error { f.wantCursors(1); return broken }), broken)
	f.wantNext(c, "b")
	f.wantCursors(2)
	f.check(c.Close())
	f.wantValues(f.rest(client.ConsumerConfig{}), "c")
}

func TestStartIsCommittedAtOnceAndCountsOnlyWithoutACursor(t *testing.T) {
	f := setUp(t, 2)
	f.fill(0, "old")
	c := f.consumer(f.client, client.ConsumerConfig{From: client.Latest()})
	f.fill(0, "new")
	f.wantNext(c, "new")
	f.awaitCursors(1, 0)
	f.check(c.Close())
	f.wantValues(f.rest(client.ConsumerConfig{From: client.AtOffset(99)}), "new")
}

func TestOnGainedChoosesTheStartAndIsRetriedIfItFails(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	startAt := func(offset int64, failures ...error) *client.Consumer {
		return f.consumer(f.client, client.ConsumerConfig{OnGained: func(_ context.Context, gained []client.Cursor) (err error) {
			if gained[0].Offset = offset; len(failures) > 0 {
				err, failures = failures[0], failures[1:]
			}
			return err
		}})
	}
	c := startAt(2, io.ErrUnexpectedEOF)
	_, err := c.Next(f.ctx)
	wantError(t, err, io.ErrUnexpectedEOF)
	f.wantNext(c, "c")
	f.check(c.Close())

	c = startAt(1)
	f.wantNext(c, "b")
	f.check(c.Close())

	c = startAt(4)
	_, err = c.Next(f.ctx)
	wantError(t, err, client.ErrOffsetOutOfRange)
	f.check(c.Close())
	f.wantCursors(1)
}

func TestSeekMovesTheCursorWithoutCallbacksEvenIfItsReplyIsLost(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	var events recorder[string]
	c := f.consumer(f.connect(client.Config{}), recordEvents(client.ConsumerConfig{}, &events))
	f.wantNext(c, "a", "b", "c")
	f.check(c.Seek(f.ctx, topic, 0, client.AtOffset(2)))
	var once sync.Once
	f.setTap(func(fr *frame) {
		if fr.isReply("seekGroup") {
			once.Do(func() { fr.cut = true })
		}
	})
	f.check(c.Seek(f.ctx, topic, 0, client.Earliest()))
	f.wantCursors(0)
	f.wantNext(c, "a", "b")
	f.wantEvents(&events, "gained")
	wantError(t, c.Seek(f.ctx, topic, 1, client.Earliest()), client.ErrNotHeld)
	wantError(t, c.Seek(f.ctx, topic, 0, client.AtOffset(4)), client.ErrOffsetOutOfRange)
	f.check(c.Close())
	f.wantCursors(1)
}

func TestPausedPartitionWaitsWhileOthersFlow(t *testing.T) {
	f := setUp(t, 2)
	f.fill(0, "a", "b")
	c := f.consumer(f.client, client.ConsumerConfig{SessionTimeout: 3 * time.Second})
	f.wantNext(c, "a")
	c.Pause(topic, 0)
	f.fill(1, "other")
	var seen recorder[client.Message]
	f.run(c, seen.add)
	f.until("word of the pause", func() bool { return strings.Contains(f.describeGroup().Partitions[0].Note, "paused") })
	f.wantValues(f.awaitMessages(&seen, 1), "other")
	c.Resume(topic, 0)
	f.wantValues(f.awaitMessages(&seen, 2), "other", "b")
}

func TestCursorInExpiredDataGivesAGapAndGoesOn(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	_, err := f.client.SeekGroup(f.ctx, groupName, topic, client.AtOffset(1))
	f.check(err)
	_, err = f.client.AlterTopic(f.ctx, topic, client.TopicSettings{Retention: time.Second})
	f.check(err)
	f.until("retention", func() bool {
		offsets, err := f.client.Offsets(f.ctx, topic)
		return err == nil && offsets[0].Start == 3
	})
	_, err = f.client.AlterTopic(f.ctx, topic, client.TopicSettings{Retention: client.Forever})
	f.check(err)
	want := client.Gap{Topic: topic, First: 1, Next: 3, Reason: client.GapExpired}

	// A gap that could not be reported stays.
	c := f.consumer(f.client, client.ConsumerConfig{OnGap: func(context.Context, *client.Gap) error { return io.ErrClosedPipe }})
	for range 2 {
		_, err = c.Next(f.ctx)
		wantError(t, err, io.ErrClosedPipe)
	}
	f.check(c.Close())

	c = f.consumer(f.client, client.ConsumerConfig{})
	_, err = c.Next(f.ctx)
	if gap, ok := errors.AsType[*client.Gap](err); !ok || *gap != want {
		t.Fatalf("got %v, want %v", err, &want)
	}
	var seen recorder[client.Message]
	f.run(c, seen.add)
	f.awaitCursors(3)
	f.fill(0, "d")
	f.wantValues(f.awaitMessages(&seen, 1), "d")
}

func TestUntilEndKeepsKeysInOrderAcrossResizesAndStops(t *testing.T) {
	f := setUp(t, 3)
	p, sent := f.producer(f.client, client.ProducerConfig{}), 0
	for _, partitions := range []int{5, 2, 4, 4} {
		for range 50 {
			f.check(p.SendAsync(f.ctx, client.Message{Key: []byte{byte(sent % 10)}, Value: []byte(strconv.Itoa(sent))}, nil))
			sent++
		}
		f.check(p.Flush(f.ctx))
		f.resizeTo(partitions)
	}
	c := f.consumer(f.client, client.ConsumerConfig{UntilEnd: true})
	f.fill(0, "later")
	count := make(map[byte]int)
	for m, err := range c.All(f.ctx) {
		f.check(err)
		if len(m.Key) == 0 || string(m.Value) != strconv.Itoa(10*count[m.Key[0]]+int(m.Key[0])) {
			t.Fatalf("key %v has the value %s out of order", m.Key, m.Value)
		}
		count[m.Key[0]]++
		sent--
	}
	if sent != 0 {
		t.Errorf("%d messages were not read", sent)
	}
}

func TestUntilEndWaitsForThePartitionsOfADeadMember(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b")
	dead := f.connect(client.Config{})
	f.wantNext(f.consumer(dead, client.ConsumerConfig{SessionTimeout: 2 * time.Second}), "a")
	dead.Close()
	f.wantValues(f.rest(client.ConsumerConfig{}), "a", "b")
}

func TestLiveConsumerReadsAnAddedPartitionFromItsBeginning(t *testing.T) {
	f := setUp(t, 1)
	c := f.consumer(f.client, client.ConsumerConfig{From: client.Latest()})
	f.fill(0, "before")
	f.wantNext(c, "before")
	f.resizeTo(2)
	f.fill(1, "after")
	f.wantNext(c, "after")
}

func TestPartitionThatHasGoneIsAGapAndCanComeBack(t *testing.T) {
	f := setUp(t, 2)
	f.fill(1, "expires")
	_, err := f.client.SeekGroup(f.ctx, groupName, topic, client.Earliest())
	f.check(err)
	f.resizeTo(1)
	_, err = f.client.AlterTopic(f.ctx, topic, client.TopicSettings{Retention: time.Second})
	f.check(err)
	f.until("the partition to go", func() bool {
		d, err := f.client.DescribeTopic(f.ctx, topic)
		return err == nil && len(d.Partitions) == 1
	})
	_, err = f.client.AlterTopic(f.ctx, topic, client.TopicSettings{Retention: client.Forever})
	f.check(err)
	var gaps recorder[client.Gap]
	cfg := client.ConsumerConfig{OnGap: func(_ context.Context, gap *client.Gap) error { gaps.add(*gap); return nil }}
	f.wantValues(f.rest(cfg))

	r := f.reader(f.client, client.ReaderConfig{})
	var seen recorder[client.Message]
	f.run(f.consumer(f.client, cfg), seen.add)
	f.resizeTo(2)
	f.fill(1, "back")
	f.wantValues(append(f.awaitMessages(&seen, 1), f.next(r)), "back", "back")
	if want := []client.Gap{{Topic: topic, Partition: 1, Next: 1, Reason: client.GapExpired}}; !slices.Equal(gaps.all(), want) {
		t.Errorf("the gaps are %v, want %v", gaps.all(), want)
	}
}

func TestConsumerCarriesOnWhileCommitsFailAndThenCommitsTheNewest(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	f.setTap(func(fr *frame) {
		var args brokerapi.BrokerCommitArgs
		var result brokerapi.BrokerCommitResult
		if fr.isCall("commit") {
			fr.edit(&args, func() { args.Commits = nil })
		} else if fr.isReply("commit") {
			fr.edit(&result, func() {
				result.Success, result.Error = nil, &brokerapi.QuireError{Code: brokerapi.ErrorCode_UNAVAILABLE, Message: "no metastore"}
			})
		}
	})
	c := f.consumer(f.connect(client.Config{Timeout: shortTimeout}), client.ConsumerConfig{})
	f.wantNext(c, "a", "b", "c")
	err := c.Commit(f.ctx)
	wantError(t, err, client.ErrUnavailable)
	wantText(t, err, "no metastore")
	f.wantCursors(client.NoOffset)
	f.heal()
	f.awaitCursors(2)
}

func TestConsumerIsToldThatItsCoordinatorIsOutOfReach(t *testing.T) {
	f := setUp(t, 1)
	ctx, stop := context.WithCancelCause(f.ctx)
	defer stop(nil)
	c := f.consumer(f.connect(client.Config{}), client.ConsumerConfig{OnWait: stop})
	f.setTap(func(fr *frame) {
		var result brokerapi.BrokerHeartbeatResult
		if fr.isReply("heartbeat") {
			fr.edit(&result, func() {
				result.Success, result.Error = nil, &brokerapi.QuireError{Code: brokerapi.ErrorCode_NOT_OWNER, Message: "no coordinator"}
			})
		}
	})
	_, err := c.Next(ctx)
	wantError(t, err, context.Canceled)
	wantText(t, context.Cause(ctx), "no coordinator")
}

func TestDeletedTopicEndsItsConsumersEvenThoseThatHoldNothing(t *testing.T) {
	f := setUp(t, 1)
	consumers := []*client.Consumer{f.consumer(f.client, client.ConsumerConfig{}), f.consumer(f.client, client.ConsumerConfig{})}
	f.check(f.client.DeleteTopic(f.ctx, topic))
	f.create(topic, client.TopicSettings{})
	f.fill(0, "another topic's")
	for _, c := range slices.Concat(consumers, consumers) {
		_, err := c.Next(f.ctx)
		wantError(t, err, client.ErrTopicNotFound)
	}
}

func TestCloseEndsAWaitingConsumer(t *testing.T) {
	f := setUp(t, 1)
	var events recorder[string]
	c := f.consumer(f.client, recordEvents(client.ConsumerConfig{}, &events))
	var waiting sync.WaitGroup
	var err error
	waiting.Go(func() { _, err = c.Next(f.ctx) })
	f.awaitCursors(0)
	f.check(c.Close())
	waiting.Wait()
	wantError(t, err, client.ErrClosed)
	f.check(c.Close())
	f.wantEvents(&events, "gained", "released")
}

func TestBadConsumerSettingsAreRefused(t *testing.T) {
	f := setUp(t, 1)
	topics := []string{topic}
	for mention, cfg := range map[string]client.ConsumerConfig{
		"group name":  {Topics: topics},
		"one topic":   {Group: "g"},
		"member name": {Group: "g", Topics: topics, Member: "a b"},
		"session":     {Group: "g", Topics: topics, SessionTimeout: time.Millisecond},
		"commit mode": {Group: "g", Topics: topics, Commit: client.CommitInTransaction + 1},
		"buffer":      {Group: "g", Topics: topics, BufferBytes: -1},
		"negative":    {Group: "g", Topics: topics, From: client.AtOffset(-1)},
	} {
		_, err := f.client.NewConsumer(f.ctx, cfg)
		wantError(t, err, client.ErrInvalid)
		wantText(t, err, mention)
	}
}

func TestPartitionAddedAgainIsReadFromItsBeginningByAGroupThatNeverHadIt(t *testing.T) {
	f := setUp(t, 2)
	latest := client.ConsumerConfig{From: client.Latest()}
	_, err := f.client.ResizeTopic(f.ctx, topic, 1)
	f.check(err)
	f.rest(latest)
	f.wantCursors(0)
	_, err = f.client.ResizeTopic(f.ctx, topic, 2)
	f.check(err)
	f.fill(0, "a")
	f.fill(1, "b")
	if got := f.rest(latest); len(got) != 2 {
		t.Fatalf("the group read %d messages of 2", len(got))
	}
}

func TestStartOfAMemberThatHasYetToReadIsKeptWhenAnotherJoins(t *testing.T) {
	f := setUp(t, 2)
	latest := client.ConsumerConfig{From: client.Latest()}
	first := f.consumer(f.client, latest)
	f.until("grants", func() bool { h := f.holders(); return h[0] != "" && h[1] != "" })
	f.fill(0, "a")
	f.fill(1, "b")
	var seen recorder[client.Message]
	second := f.consumer(f.client, latest)
	f.until("a handover", func() bool { h := f.holders(); return h[0] != h[1] })
	f.run(first, seen.add)
	f.run(second, seen.add)
	f.awaitCursors(1, 1)
	if got := seen.all(); len(got) != 2 {
		t.Fatalf("the group read %d messages of 2", len(got))
	}
}

func TestStartBelowTheCursorMovesItBack(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	f.rest(client.ConsumerConfig{})
	c := f.consumer(f.client, client.ConsumerConfig{OnGained: func(_ context.Context, gained []client.Cursor) error {
		gained[0].Offset = 0
		return nil
	}})
	c.Mark(f.wantNext(c, "a"))
	f.check(c.Commit(f.ctx))
	f.check(c.Close())
	f.wantCursors(1)
}

func TestCloseCanBeCalledAgainAfterOnLostPanicked(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a")
	c := f.consumer(f.client, client.ConsumerConfig{
		OnLost: func(context.Context, []client.Cursor, bool) error { panic("broken") },
	})
	f.wantNext(c, "a")
	for i, want := range []any{"broken", nil} {
		func() {
			defer func() {
				if got := recover(); got != want {
					t.Errorf("call %d of Close panicked with %v, want %v", i+1, got, want)
				}
			}()
			f.check(c.Close())
		}()
	}
}
