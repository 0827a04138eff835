package guarantees_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// An interceptor is a client whose next request of one method is taken off the wire, and
// whose connection then breaks. The test delivers that request whenever it likes.
type interceptor struct {
	*client.Client
	f    fixture
	dial func(ctx context.Context, network, addr string) (net.Conn, error)
	trap atomic.Pointer[requestTrap]
}

type requestTrap struct {
	method string
	// caught runs before the client notices anything. deliver returns once the broker has answered.
	caught func(deliver func())
}

func (f fixture) newInterceptor() *interceptor {
	_, _, process := f.IsolatedClient()
	i := &interceptor{f: f, dial: process.Dial}
	i.Client = testkit.Must(client.New(client.Config{
		Brokers: testcluster.Addrs(f.Brokers), Timeout: time.Minute,
		Dial: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := process.Dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return &interceptedConn{Conn: conn, interceptor: i, addr: addr}, nil
		},
	}))(f.t)
	f.t.Cleanup(i.Close)
	return i
}

type interceptedConn struct {
	net.Conn
	interceptor *interceptor
	addr        string
	pending     []byte
}

func (c *interceptedConn) Write(p []byte) (int, error) {
	c.pending = append(c.pending, p...)
	for len(c.pending) >= 4 && len(c.pending) >= 4+int(binary.BigEndian.Uint32(c.pending)) {
		size := 4 + binary.BigEndian.Uint32(c.pending)
		frame := bytes.Clone(c.pending[:size])
		c.pending = c.pending[size:]
		trap := c.interceptor.trap.Load()
		if trap != nil && bytes.Contains(frame, []byte(trap.method)) && c.interceptor.trap.CompareAndSwap(trap, nil) {
			trap.caught(func() { c.interceptor.deliver(c.addr, frame) })
			return 0, errors.Join(net.ErrClosed, c.Close())
		}
		if _, err := c.Conn.Write(frame); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

func (i *interceptor) deliver(addr string, frame []byte) {
	conn, err := i.dial(i.f.t.Context(), "tcp", addr)
	if err == nil {
		defer func() { _ = conn.Close() }()
		_, err = conn.Write(frame)
	}
	if err == nil {
		_, err = io.ReadFull(conn, make([]byte, 4))
	}
	if err != nil {
		i.f.t.Errorf("the late request got no answer: %v", err)
	}
}

// delay makes a call whose first try is held back, and returns the function that delivers that try.
// With giveUp the caller cancels the call, and otherwise a retry succeeds.
func (i *interceptor) delay(method string, giveUp bool, call func(context.Context) error) (deliver func()) {
	i.f.t.Helper()
	ctx, cancel := context.WithCancel(i.f.t.Context())
	defer cancel()
	held := make(chan func(), 1)
	i.trap.Store(&requestTrap{method, func(deliver func()) {
		if giveUp {
			cancel()
		}
		held <- deliver
	}})
	if err := call(ctx); (err != nil) != giveUp || len(held) == 0 {
		i.f.t.Fatalf("%s gave %v, and %d of its tries were held", method, err, len(held))
	}
	return <-held
}

// loseReply has the next try of a method applied, and runs meanwhile before the client retries.
func (i *interceptor) loseReply(method string, meanwhile func() error) {
	i.trap.Store(&requestTrap{method, func(deliver func()) {
		deliver()
		if err := meanwhile(); err != nil {
			i.f.t.Error(err)
		}
	}})
	i.f.t.Cleanup(func() {
		if i.trap.Load() != nil {
			i.f.t.Errorf("%s was never sent", method)
		}
	})
}

// committed returns the cursor of group g in partition 0, or -1.
func (f fixture) committed() int64 {
	s := f.State()
	if g := s.GroupNamed("g"); g != nil {
		if cursor := s.Cursor(g.ID, meta.PartitionKey{Topic: f.topic.ID}); cursor != nil {
			return cursor.Offset
		}
	}
	return -1
}

type clientCall func(context.Context, *client.Client) error

func TestALateCallUndoesNoLaterOne(t *testing.T) {
	f := start(t, config{Brokers: 2, Bookies: 4}, client.TopicSettings{})
	f.store(f.owner(), batch(0, 0, "a", "b", "c"))
	spare := f.Bookies[3]

	retain := func(d time.Duration) clientCall {
		return func(ctx context.Context, c *client.Client) error {
			return errorOf(c.AlterTopic(ctx, "orders", client.TopicSettings{Retention: d}))
		}
	}
	create := func(ctx context.Context, c *client.Client) error {
		return errorOf(c.CreateTopic(ctx, "t", client.TopicSettings{}))
	}
	resize := func(n int) clientCall {
		return func(ctx context.Context, c *client.Client) error { return errorOf(c.ResizeTopic(ctx, "t", n)) }
	}
	remove := func(ctx context.Context, c *client.Client) error { return c.DeleteTopic(ctx, "t") }
	seek := func(offset int64) clientCall {
		return func(ctx context.Context, c *client.Client) error {
			return errorOf(c.SeekGroup(ctx, "g", "orders", client.AtOffset(offset)))
		}
	}
	removeGroup := func(ctx context.Context, c *client.Client) error { return c.DeleteGroup(ctx, "g") }
	createQueue := func(ctx context.Context, c *client.Client) error {
		return errorOf(c.CreateQueue(ctx, "q", client.QueueSettings{Topic: "orders"}))
	}
	removeQueue := func(ctx context.Context, c *client.Client) error { return c.DeleteQueue(ctx, "q") }
	redrive := func(ctx context.Context, c *client.Client) error { return errorOf(c.RedriveQueue(ctx, "q")) }
	attempts := func(n int) clientCall {
		return func(ctx context.Context, c *client.Client) error {
			return errorOf(c.AlterQueue(ctx, "q", client.QueueSettings{MaxAttempts: n}))
		}
	}
	pause := func(ctx context.Context, c *client.Client) error { return c.PauseQueue(ctx, "q") }
	resume := func(ctx context.Context, c *client.Client) error { return c.ResumeQueue(ctx, "q") }
	purge := func(ctx context.Context, c *client.Client) error { return c.PurgeQueue(ctx, "q") }
	discard := func(offset int64) clientCall {
		return func(ctx context.Context, c *client.Client) error {
			return c.DiscardJobs(ctx, "q", client.JobID{Offset: offset})
		}
	}
	order := func(ctx context.Context, _ *client.Client) error {
		return errorOf(f.Brokers[0].BrokerAPI().Send(ctx, &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{}}}))
	}
	move := func(to *node) clientCall {
		return func(ctx context.Context, c *client.Client) error { return c.MovePartition(ctx, "orders", 0, to.Addr()) }
	}
	drain := func(ctx context.Context, c *client.Client) error { return c.Drain(ctx, spare.Addr(), nil) }
	undrain := func(ctx context.Context, c *client.Client) error { return c.CancelDrain(ctx, spare.Addr()) }
	deadLetter := func(ctx context.Context, _ *client.Client) error {
		request := &brokerapi.SendRequest{Topic: "q.dead", Messages: []*brokerapi.Message{{}}}
		return errorOf(f.Brokers[0].BrokerAPI().Send(ctx, request))
	}

	// summary is all that the calls change.
	summary := func() string {
		s := f.State()
		var text strings.Builder
		for _, topic := range s.Topics() {
			fmt.Fprintf(&text, "%s has %d partitions and keeps %d ms; ", topic.Name, topic.Partitions, topic.RetentionMs)
		}
		for _, q := range s.Queues() {
			fmt.Fprintf(&text, "%s is redriven to %d, done to %d, has %d attempts and is paused: %v; ",
				q.Name, q.Redriven, s.QueueCursor(q.ID, 0).Offset, q.MaxAttempts, q.Paused)
		}
		p := s.Partition(meta.PartitionKey{Topic: f.topic.ID})
		fmt.Fprintf(&text, "%d groups; cursor %d; owner %s%s; draining %v",
			len(s.Groups()), f.committed(), p.Owner, p.NextOwner, spare.Record().Draining)
		return text.String()
	}

	const retried, givenUp = false, true
	i, other := f.newInterceptor(), f.Client()
	for n, test := range []struct {
		method string
		giveUp bool
		late   clientCall
		later  []clientCall
	}{
		{"alterTopic", retried, retain(time.Hour), []clientCall{retain(client.Forever)}},
		// The later call finds nothing to change.
		{"alterTopic", givenUp, retain(time.Hour), []clientCall{retain(client.Forever)}},
		{"createTopic", givenUp, create, []clientCall{create, remove}},
		{"createTopic", retried, create, []clientCall{remove}},
		{"deleteGroup", givenUp, removeGroup, []clientCall{create, seek(0)}},
		{"resizeTopic", retried, resize(2), []clientCall{resize(3)}},
		{"deleteTopic", givenUp, remove, []clientCall{resize(1)}},
		{"seekGroup", retried, seek(3), []clientCall{seek(0)}},
		{"seekGroup", givenUp, seek(3), []clientCall{seek(1)}},
		{"deleteGroup", retried, removeGroup, []clientCall{seek(2)}},
		{"seekGroup", givenUp, seek(3), []clientCall{removeGroup}},
		{"createQueue", retried, createQueue, []clientCall{removeQueue}},
		{"createQueue", givenUp, createQueue, []clientCall{createQueue, removeQueue}},
		{"redriveQueue", givenUp, redrive, []clientCall{createQueue, deadLetter}},
		{"redriveQueue", retried, redrive, []clientCall{deadLetter}},
		{"deleteQueue", givenUp, removeQueue, []clientCall{redrive}},
		{"alterQueue", retried, attempts(2), []clientCall{attempts(3)}},
		{"alterQueue", givenUp, attempts(2), []clientCall{attempts(3)}},
		{"pauseQueue", givenUp, pause, []clientCall{resume}},
		{"pauseQueue", retried, resume, []clientCall{pause}},
		{"changeJobs", givenUp, discard(0), []clientCall{discard(1)}},
		{"purgeQueue", retried, purge, []clientCall{order}},
		{"purgeQueue", givenUp, purge, []clientCall{removeQueue, createQueue}},
		{"movePartition", retried, move(f.Brokers[0]), []clientCall{move(f.Brokers[1])}},
		{"movePartition", givenUp, move(f.Brokers[0]), []clientCall{move(f.Brokers[1])}},
		{"drainNode", givenUp, drain, []clientCall{undrain}},
		{"drainNode", retried, undrain, []clientCall{drain}},
	} {
		deliver := i.delay(test.method, test.giveUp, func(ctx context.Context) error { return test.late(ctx, i.Client) })
		for _, call := range test.later {
			f.check(call(t.Context(), other))
		}
		want := summary()
		deliver()
		if got := summary(); got != want {
			t.Errorf("case %d: after the late %s\n got: %s\nwant: %s", n, test.method, got, want)
		}
	}
}

func TestACallThatWasRefusedIsNotAppliedLater(t *testing.T) {
	f := start(t, config{Bookies: 4}, client.TopicSettings{})
	ctx, i := t.Context(), f.newInterceptor()
	held := make(chan func(), 1)
	hold := func(deliver func()) { held <- deliver }

	i.trap.Store(&requestTrap{"createQueue", hold})
	wantIs(t, errorOf(i.CreateQueue(ctx, "q", client.QueueSettings{Topic: "t"})), client.ErrTopicNotFound)
	f.CreateTopic("t", client.TopicSettings{})
	(<-held)()
	if f.State().QueueNamed("q") != nil {
		t.Error("the queue was made after its caller had been told that it could not be")
	}

	i.trap.Store(&requestTrap{"deleteCursors", hold})
	wantIs(t, i.DeleteCursors(ctx, "g", "orders"), client.ErrGroupNotFound)
	f.store(f.owner(), batch(0, 0, "a"))
	api := f.Brokers[0].BrokerAPI()
	testkit.Must(api.Commit(ctx, "g", []*brokerapi.Commit{{TopicID: f.topic.ID, Grant: f.firstGrant(), Offset: 1}}))(t)
	f.check(api.LeaveGroup(ctx, "g", "m", 1))
	(<-held)()
	if at := f.committed(); at != 1 {
		t.Errorf("the cursor is %d, though 1 was committed after its deletion had been refused", at)
	}

	id := f.Bookies[3].Record().ID
	i.trap.Store(&requestTrap{"forgetNode", hold})
	wantErrorText(t, i.Forget(ctx, client.DeadNode{ID: id}), "is live")
	f.Bookies[3].Kill()
	f.Until("the bookie is dead", func() bool { return !f.State().Node(id).Live })
	(<-held)()
	if f.State().Node(id) == nil {
		t.Error("the bookie was forgotten after its operator had been told that it could not be")
	}
}

func TestASeekThatIsNotAppliedLeavesNoGroup(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	err := f.owner().BrokerAPI().SeekGroup(t.Context(), "g", "orders", 0, []*brokerapi.CursorMove{{Grant: 1}})
	wantCode(t, err, brokerapi.ErrorCode_STALE_GRANT, "partition 0")
	if g := f.State().GroupNamed("g"); g != nil {
		t.Errorf("the seek has left %v", g)
	}
}

func TestARetryGetsTheFirstResult(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.store(f.owner(), batch(0, 0, "a", "b", "c"))
	ctx, i, other := t.Context(), f.newInterceptor(), f.Client()

	i.loseReply("alterTopic", func() error {
		return errorOf(other.AlterTopic(ctx, "orders", client.TopicSettings{Retention: client.Forever}))
	})
	altered := testkit.Must(i.AlterTopic(ctx, "orders", client.TopicSettings{Retention: time.Hour}))(t)
	if ms := f.State().Topic(f.topic.ID).RetentionMs; altered.Retention != time.Hour || ms != 0 {
		t.Errorf("the alter returned a retention of %v, and the topic keeps %d ms", altered.Retention, ms)
	}

	i.loseReply("createTopic", func() error { return other.DeleteTopic(ctx, "t") })
	created := testkit.Must(i.CreateTopic(ctx, "t", client.TopicSettings{}))(t)
	if now := f.State().TopicNamed("t"); created.ID == 0 || now != nil {
		t.Errorf("the create returned %v, and the deleted topic is %v", created, now)
	}

	i.loseReply("seekGroup", func() error {
		grant := f.firstGrant()
		commit := []*brokerapi.Commit{{TopicID: f.topic.ID, Grant: grant, Offset: 3}}
		api := f.Brokers[0].BrokerAPI()
		return errors.Join(errorOf(api.Commit(ctx, "g", commit)), api.LeaveGroup(ctx, "g", "m", 1))
	})
	testkit.Must(i.SeekGroup(ctx, "g", "orders", client.Earliest()))(t)
	if at := f.committed(); at != 3 {
		t.Errorf("the cursor is %d, though 3 was committed after the seek", at)
	}

	i.loseReply("deleteGroup", func() error { return nil })
	f.check(i.DeleteGroup(ctx, "g"))

	testkit.Must(other.CreateQueue(ctx, "q", client.QueueSettings{Topic: "orders"}))(t)
	letters := &brokerapi.SendRequest{Topic: "q.dead", Messages: []*brokerapi.Message{{}, {}}}
	send := func() error { return errorOf(f.Brokers[0].BrokerAPI().Send(ctx, letters)) }
	f.check(send())
	i.loseReply("redriveQueue", func() error { return errors.Join(send(), send()) })
	if count := testkit.Must(i.RedriveQueue(ctx, "q"))(t); count != 2 || f.State().QueueNamed("q").Redriven != 2 {
		t.Errorf("the redrive counted %d letters, and went to %d", count, f.State().QueueNamed("q").Redriven)
	}

	i.loseReply("changeJobs", func() error { return nil })
	f.check(i.DiscardJobs(ctx, "q", client.JobID{}))
}

// firstGrant joins the group "g" as the member "m" with token 1, and waits for the grant of partition 0.
func (f fixture) firstGrant() (grant int64) {
	f.t.Helper()
	f.Until("the member has a grant", func() bool {
		beat := &brokerapi.Heartbeat{Group: "g", Member: "m", Token: 1, Topics: []string{f.topic.Name}}
		assignment, err := f.Brokers[0].BrokerAPI().Heartbeat(f.t.Context(), beat)
		if err == nil && len(assignment.Grants) > 0 {
			grant = assignment.Grants[0].Number
		}
		return grant != 0
	})
	return grant
}

func TestConcurrentChangesOfOneThingAllSucceed(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	var callers sync.WaitGroup
	for n := range 8 {
		c := f.Client()
		callers.Go(func() {
			want := time.Duration(n+1) * time.Hour
			got, err := c.AlterTopic(t.Context(), "orders", client.TopicSettings{Retention: want})
			if err != nil || got.Retention != want {
				t.Errorf("caller %d got a retention of %v, and error %v", n, got.Retention, err)
			}
		})
	}
	callers.Wait()

	// A call that is overtaken while its caller still waits is made again.
	i := f.newInterceptor()
	i.trap.Store(&requestTrap{"alterTopic", func(func()) {
		settings := client.TopicSettings{Retention: time.Minute}
		if _, err := f.Client().AlterTopic(t.Context(), "orders", settings); err != nil {
			t.Error(err)
		}
	}})
	testkit.Must(i.AlterTopic(t.Context(), "orders", client.TopicSettings{Retention: client.Forever}))(t)
	if ms := f.State().Topic(f.topic.ID).RetentionMs; ms != 0 || i.trap.Load() != nil {
		t.Errorf("the topic keeps %d ms", ms)
	}
}

func TestALateJoinDisplacesNobody(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	cfg := client.ConsumerConfig{Group: "g", Member: "m", Topics: []string{"orders"}}
	i := f.newInterceptor()
	deliver := i.delay("heartbeat", true, func(ctx context.Context) error { return errorOf(i.NewConsumer(ctx, cfg)) })
	successor := testkit.Must(f.Client().NewConsumer(t.Context(), cfg))(t)
	token := f.State().GroupNamed("g").Members[0].Incarnation
	deliver()
	if f.State().GroupNamed("g").Members[0].Incarnation != token {
		t.Error("the join of a process that had given up took its successor's place")
	}
	f.check(successor.Close())
}

func TestADrainThatIsCancelledStaysSo(t *testing.T) {
	f := start(t, config{Bookies: 4}, client.TopicSettings{})
	f.store(f.owner(), batch(0, 0, "a"))
	holder := f.State().Node(f.Chain(f.topic, 0)[0].WriteSet[0].Bookie)
	var cancel sync.Once
	ctx := t.Context()
	err := f.Client().Drain(ctx, holder.ID, func(client.DrainProgress) {
		cancel.Do(func() { f.check(f.Client().CancelDrain(ctx, holder.ID)) })
	})
	wantErrorText(t, err, "cancelled")
	if f.State().Node(holder.ID).Draining {
		t.Error("the node is being drained again")
	}
}

func TestALateRevocationSparesALaterToken(t *testing.T) {
	f := start(t, config{Secure: true}, client.TopicSettings{})
	ctx, api := t.Context(), f.Brokers[0].BrokerAPI()
	admin := brokerapi.NewAdminClient(api.Client_())
	begin := func(id int64) *brokerapi.Call {
		return &brokerapi.Call{ID: id, Index: testkit.Must(api.ChangeIndex(ctx))(t)}
	}
	settings := client.TokenSettings{Produce: []string{"orders"}}

	lateCreate, hash := begin(1), authtoken.HashOf(authtoken.New())
	testkit.Must(f.Client().CreateToken(ctx, "shop", settings))(t)
	revoke := begin(2)
	f.check(admin.RevokeToken(ctx, "shop", 0, revoke))
	_, err := admin.CreateToken(ctx, &brokerapi.Token{Name: "shop", Produce: settings.Produce}, hash[:], lateCreate)
	wantCode(t, err, brokerapi.ErrorCode_STALE_CALL, "token/shop")

	testkit.Must(f.Client().CreateToken(ctx, "shop", settings))(t)
	f.check(admin.RevokeToken(ctx, "shop", 0, revoke))
	if f.State().TokenNamed("shop").Revoked {
		t.Error("a repeat of the revocation hit the later token")
	}
}

func TestABrokerGuardsACallThatHasNoIndex(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	// The long name tells the broker's question about this topic from a ping.
	letters := f.CreateTopic(strings.Repeat("d", 240), client.TopicSettings{})
	owner := f.Owner(letters, 0)
	slow := f.otherBroker(owner)
	settings := &brokerapi.QueueSettings{Topic: "orders", DeadLetter: letters.Name}
	// The link must be open before it is cut.
	question := &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{{Topic: letters.Name}}}
	testkit.Must(slow.BrokerAPI().Seek(t.Context(), question))(t)

	f.Net.Cut(slow.Host, owner.Host)
	late := make(chan error, 1)
	go func() { late <- errorOf(slow.BrokerAPI().CreateQueue(t.Context(), "q", settings, 0)) }()
	f.AwaitHeld(slow, owner, int64(len(letters.Name)))
	testkit.Must(owner.BrokerAPI().CreateQueue(t.Context(), "q", settings, 0))(t)
	f.check(owner.BrokerAPI().DeleteQueue(t.Context(), "q", 0))
	f.Net.Heal()

	if err := <-late; err == nil || f.State().QueueNamed("q") != nil {
		t.Errorf("the late create gave %v, and the deleted queue is %v", err, f.State().QueueNamed("q"))
	}
}

func TestACommitPastTheEndIsRefused(t *testing.T) {
	f := start(t, config{Brokers: 2, ShortTimeouts: true}, client.TopicSettings{})
	owner := f.owner()
	other := f.otherBroker(owner)
	f.store(owner, batch(0, 0, "a", "b", "c"))
	grant := f.firstGrant()
	commit := func(via *node, offset int64, checked bool) *brokerapi.QuireError {
		commits := []*brokerapi.Commit{{TopicID: f.topic.ID, Grant: grant, Offset: offset, Checked: checked}}
		return testkit.Must(via.BrokerAPI().Commit(t.Context(), "g", commits))(t)[0].Error
	}
	wantConfirmed := func(via *node, offset int64, checked bool) {
		t.Helper()
		if err := commit(via, offset, checked); err != nil || f.committed() != offset {
			t.Fatalf("a commit of %d gave %v, and the cursor is %d", offset, err, f.committed())
		}
	}
	for _, via := range f.Brokers {
		if err := commit(via, 4, false); err == nil || err.Code != brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE {
			t.Fatalf("a commit of 4 at end 3 gave %v", err)
		}
	}
	wantConfirmed(other, 1, false)
	wantConfirmed(owner, 3, false)
	err := other.BrokerAPI().SeekGroup(t.Context(), "g", "orders", 0, []*brokerapi.CursorMove{{Offset: 4}})
	wantCode(t, err, brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE, "ends at 3")

	// Without the owner, a commit is confirmed if the metadata or the caller knows that it is in range.
	f.store(owner, batch(0, 0, "d", "e"))
	f.check(f.Client().MovePartition(t.Context(), "orders", 0, other.Addr()))
	f.store(other, batch(0, 0, "f"))
	grant = f.firstGrant()
	f.Cut(owner, other)
	wantConfirmed(owner, 5, false)
	wantConfirmed(owner, 6, true)
	unchecked := commit(owner, 7, false)
	if unchecked == nil || unchecked.Code != brokerapi.ErrorCode_UNAVAILABLE || f.committed() != 6 {
		t.Errorf("a commit that nobody could check gave %v", unchecked)
	}
	f.Net.Heal()
}

func TestDeletionIsNotMisledByABrokerThatKnowsAnEarlierNamesake(t *testing.T) {
	t.Parallel()
	for name, kind := range map[string]struct {
		create func(context.Context, *client.Client) error
		remove func(*client.Client, context.Context, string) error
		exists func(*meta.State) bool
	}{
		"topic": {
			func(ctx context.Context, c *client.Client) error {
				return errorOf(c.CreateTopic(ctx, "x", client.TopicSettings{}))
			},
			(*client.Client).DeleteTopic,
			func(s *meta.State) bool { return s.TopicNamed("x") != nil },
		},
		"queue": {
			func(ctx context.Context, c *client.Client) error {
				return errorOf(c.CreateQueue(ctx, "x", client.QueueSettings{Topic: "orders"}))
			},
			(*client.Client).DeleteQueue,
			func(s *meta.State) bool { return s.QueueNamed("x") != nil },
		},
		"token": {
			func(ctx context.Context, c *client.Client) error {
				return errorOf(c.CreateToken(ctx, "x", client.TokenSettings{Produce: []string{"orders"}}))
			},
			(*client.Client).RevokeToken,
			func(s *meta.State) bool {
				return slices.ContainsFunc(s.Tokens(), func(t *metaapi.Token) bool { return t.Name == "x" && !t.Revoked })
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Brokers: 2, Secure: true, ShortTimeouts: true}, client.TopicSettings{})
			ctx, stale, current := t.Context(), f.Brokers[0], f.Client(f.Brokers[1])
			f.check(kind.create(ctx, f.Client(stale)))
			f.Cut(stale, f.Metastores...)
			f.check(errors.Join(kind.remove(current, ctx, "x"), kind.create(ctx, current)))

			// A client tries its first address first.
			f.check(kind.remove(f.Client(stale, f.Brokers[1]), ctx, "x"))
			if kind.exists(f.State()) {
				t.Errorf("the %s is still there", name)
			}
		})
	}
}
