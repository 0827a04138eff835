package access_test

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/xslices"
)

// A rule is a call, a token that is just enough for it, and some that fall just short.
type rule struct {
	method string
	call   func(api) error
	enough rights
	weak   []rights
	// refusal is what the call meets once it is past the guard, if it cannot succeed here.
	refusal brokerapi.ErrorCode
}

// rules are in an order in which each call can succeed.
func (f *fixture) rules() []rule {
	ctx := f.t.Context()
	var (
		unrelated   = rights{Admin: on("payroll", "orders2", "rders")}
		producer    = rights{Produce: on("ord*")}
		consumer    = rights{Consume: on("orders")}
		member      = rights{Consume: on("orders", "team")}
		manager     = rights{Admin: on("new*")}
		queueWorker = rights{Consume: on("jobs")}
		queueAdmin  = rights{Admin: on("jobs")}
		operator    = rights{Admin: on("")}

		worker          = rights{Produce: on(""), Consume: on("")}
		notProducers    = []rights{unrelated, {Consume: on("")}}
		notConsumers    = []rights{unrelated, {Produce: on("")}}
		notMembers      = []rights{consumer, {Admin: on("team"), Produce: on("")}}
		notQueueWorkers = []rights{{Admin: on("orders")}, {Produce: on("")}}
		notQueueAdmins  = []rights{{Admin: on("orders", "jobs.dead")}, worker}
		notManagers     = []rights{unrelated, worker}
		notOperators    = []rights{worker, {Admin: on("orders", "new", "token", "made")}}
	)
	var builder record.Builder
	builder.Add(record.Record{Value: []byte("lamp")})
	batch, hash := builder.Build(record.Uncompressed), authtoken.HashOf(authtoken.New())
	var grant int64
	var ticket *brokerapi.Ticket
	transactor := &brokerapi.Transactor{ID: "copier"}

	return []rule{
		{method: "authenticate", enough: producer}, // Its call depends on the secret.
		{"changeIndex", func(b api) error { return errorOf(b.ChangeIndex(ctx)) }, producer, nil, 0},
		{"createTopic", func(b api) error {
			return errorOf(b.CreateTopic(ctx, &brokerapi.CreateTopicRequest{Name: "news", Settings: &brokerapi.TopicSettings{Replicas: 1}}))
		}, manager, notManagers, 0},
		{"alterTopic", func(b api) error {
			return errorOf(b.AlterTopic(ctx, &brokerapi.AlterTopicRequest{Topic: "news", Settings: &brokerapi.TopicSettings{RetentionMs: -1}}))
		}, manager, notManagers, 0},
		{"resizeTopic", func(b api) error { return errorOf(b.ResizeTopic(ctx, "news", 0, 2)) }, manager, notManagers, 0},
		{"truncateTopic", func(b api) error { return errorOf(b.TruncateTopic(ctx, "news", 0, nil)) }, manager, notManagers, 0},
		{"compactTopic", func(b api) error { return errorOf(b.CompactTopic(ctx, "news", 0, nil)) }, manager, notManagers, brokerapi.ErrorCode_INVALID},
		{"deleteTopic", func(b api) error { return b.DeleteTopic(ctx, "news", 0) }, manager, notManagers, 0},
		{"listTopics", func(b api) error { return errorOf(b.ListTopics(ctx)) }, producer, nil, 0},
		{"describeTopic", func(b api) error { return errorOf(b.DescribeTopic(ctx, "orders")) }, producer, []rights{unrelated}, 0},
		{"route", func(b api) error { return errorOf(b.Route(ctx, "orders", 0)) }, consumer, []rights{unrelated}, 0},
		{"seek", func(b api) error {
			return partError(b.Seek(ctx, &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{{Topic: "orders"}}}))
		}, producer, []rights{unrelated}, 0},
		{"issueProducer", func(b api) error { return errorOf(b.IssueProducer(ctx, 0)) }, producer, []rights{consumer}, 0},
		{"produce", func(b api) error {
			return partError(b.Produce(ctx, &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{{Topic: "orders", Batch: batch}}}))
		}, producer, notProducers, 0},
		{"send", func(b api) error {
			return partError(b.Send(ctx, &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{}}}))
		}, producer, notProducers, 0},
		{"fetch", func(b api) error {
			response, err := b.Fetch(ctx, fromStart(0, "orders"))
			if err != nil {
				return err
			}
			return partError(response.Results, nil)
		}, consumer, notConsumers, 0},
		{"receive", func(b api) error { return partError(b.Receive(ctx, fromStart(0, "orders"))) }, consumer, notConsumers, 0},
		{"seekGroup", func(b api) error {
			return b.SeekGroup(ctx, "team", "orders", 0, []*brokerapi.CursorMove{{Offset: 1}})
		}, member, notMembers, 0},
		{"heartbeat", func(b api) (err error) {
			grant, err = f.join(b, "ada", "orders")
			return err
		}, member, notMembers, 0},
		{"submitPlan", func(b api) error { return b.SubmitPlan(ctx, "team", 0, nil, false) }, member, notMembers, 0},
		{"commit", func(b api) error {
			return partError(b.Commit(ctx, "team", []*brokerapi.Commit{{TopicID: f.orders.ID, Grant: grant, Offset: 2}}))
		}, member, notMembers, 0},
		{"initTransactor", func(b api) error {
			given, err := b.InitTransactor(ctx, &brokerapi.InitTransactorRequest{ID: "copier", Nonce: 1})
			transactor = cmp.Or(given, transactor)
			return err
		}, rights{Produce: on("copier")}, append(notProducers, producer), 0},
		{"endTransaction", func(b api) error {
			cursors := []*brokerapi.GroupCommits{{Group: "team", Commits: []*brokerapi.Commit{{TopicID: f.orders.ID, Grant: grant, Offset: 2}}}}
			return errorOf(b.EndTransaction(ctx, &brokerapi.EndTransactionRequest{Transactor: transactor, Commit: true, Cursors: cursors}))
		}, rights{Produce: on("copier"), Consume: member.Consume}, []rights{member, {Produce: on(""), Consume: on("team")}}, 0},
		{"listGroups", func(b api) error { return errorOf(b.ListGroups(ctx)) }, producer, nil, 0},
		{"describeGroup", func(b api) error { return errorOf(b.DescribeGroup(ctx, "team", false)) }, rights{Consume: on("team")}, notConsumers, 0},
		{"leaveGroup", func(b api) error { return b.LeaveGroup(ctx, "team", "ada", 1) }, member, notMembers, 0},
		{"deleteGroup", func(b api) error { return b.DeleteGroup(ctx, "team") },
			rights{Admin: on("team"), Consume: on("orders")}, []rights{worker, notMembers[1]}, 0},
		{"deleteCursors", func(b api) error { return b.DeleteCursors(ctx, "team", "orders", 0) },
			rights{Admin: on("team"), Consume: on("orders")}, []rights{worker, {Admin: on("team")}}, brokerapi.ErrorCode_GROUP_NOT_FOUND},
		{"createQueue", func(b api) error {
			return errorOf(b.CreateQueue(ctx, "jobs", &brokerapi.QueueSettings{Topic: "orders", DeadLetter: "failed"}, 0))
		}, rights{Admin: on("jobs", "failed"), Consume: on("orders")}, []rights{
			{Admin: on("failed"), Consume: on("")}, {Admin: on("jobs"), Produce: on(""), Consume: on("")}, {Admin: on("jobs", "failed"), Produce: on("")},
		}, 0},
		{"listQueues", func(b api) error {
			queues, err := b.ListQueues(ctx)
			if len(queues) > 0 {
				return fmt.Errorf("a producer sees %v", queues)
			}
			return err
		}, producer, nil, 0},
		{"lease", func(b api) (err error) {
			ticket, err = f.lease(b)
			return err
		}, queueWorker, notQueueWorkers, 0},
		{"settle", func(b api) error {
			failures, err := b.Settle(ctx, &brokerapi.SettleRequest{Queue: "jobs", Settlements: []*brokerapi.Settlement{{Ticket: ticket, Action: brokerapi.Action_ACK}}})
			if len(failures) > 0 {
				return failures[0].Error
			}
			return err
		}, queueWorker, notQueueWorkers, 0},
		{"describeQueue", func(b api) error { return errorOf(b.DescribeQueue(ctx, "jobs", false)) }, queueWorker, notQueueWorkers, 0},
		{"redriveQueue", func(b api) error { return errorOf(b.RedriveQueue(ctx, "jobs", 0)) }, queueAdmin, notQueueAdmins, 0},
		{"listJobs", func(b api) error { return errorOf(b.ListJobs(ctx, &brokerapi.ListJobsRequest{Queue: "jobs"})) }, queueWorker, notQueueWorkers, 0},
		{"queueEnds", func(b api) error { return errorOf(b.QueueEnds(ctx, "jobs", 0)) }, queueAdmin, notQueueAdmins, 0},
		{"alterQueue", func(b api) error {
			return errorOf(b.AlterQueue(ctx, "jobs", 0, &brokerapi.QueueSettings{MaxAttempts: 3}))
		}, queueAdmin, notQueueAdmins, 0},
		{"pauseQueue", func(b api) error { return b.PauseQueue(ctx, "jobs", 0, true) }, queueAdmin, notQueueAdmins, 0},
		{"purgeQueue", func(b api) error { return b.PurgeQueue(ctx, "jobs", 0, nil) }, queueAdmin, notQueueAdmins, 0},
		{"changeJobs", func(b api) error {
			return b.ChangeJobs(ctx, "jobs", 0, brokerapi.JobAction_DISCARD, []*brokerapi.JobId{{}})
		}, queueAdmin, notQueueAdmins, brokerapi.ErrorCode_JOB_NOT_FOUND},
		{"deleteQueue", func(b api) error { return b.DeleteQueue(ctx, "jobs", 0) }, queueAdmin, notQueueAdmins, 0},
		{"clusterStatus", func(b api) error { return errorOf(b.ClusterStatus(ctx)) }, rights{Consume: on("")}, []rights{unrelated}, 0},
		{"movePartition", func(b api) error { return b.MovePartition(ctx, "orders", 0, 0, f.other.Addr()) }, operator, notOperators, 0},
		{"drainNode", func(b api) error { return errorOf(b.DrainNode(ctx, f.owner.Addr(), true)) }, operator, notOperators, 0},
		{"forgetNode", func(b api) error { return errorOf(b.ForgetNode(ctx, "nobody", false)) }, operator, notOperators, brokerapi.ErrorCode_INVALID},
		{"backup", func(b api) error { return errorOf(b.Backup(ctx)) }, operator, notOperators, 0},
		{"createToken", func(b api) error {
			return errorOf(b.CreateToken(ctx, &brokerapi.Token{Name: "made", Produce: on("orders")}, hash[:]))
		}, operator, notOperators, 0},
		{"listTokens", func(b api) error { return errorOf(b.ListTokens(ctx)) }, operator, notOperators, 0},
		{"revokeToken", func(b api) error { return b.RevokeToken(ctx, "made", 0) }, operator, notOperators, 0},
	}
}

// partError returns the error of a call, or else that of its one part.
func partError[T interface{ GetError() *brokerapi.QuireError }](parts []T, err error) error {
	switch {
	case err != nil:
		return err
	case len(parts) != 1:
		return fmt.Errorf("the answer has %d parts", len(parts))
	case parts[0].GetError() != nil:
		return parts[0].GetError()
	}
	return nil
}

// join makes a member of the group team, under the token 1, and returns its first grant.
func (f *fixture) join(b api, member, topic string) (int64, error) {
	beat := &brokerapi.Heartbeat{Group: "team", Member: member, Token: 1, Topics: on(topic), SessionMs: 600_000, WaitMs: 1000}
	for {
		switch a, err := b.Heartbeat(f.t.Context(), beat); {
		case err != nil:
			return 0, err
		case len(a.Grants) > 0:
			return a.Grants[0].Number, nil
		default:
			beat.Version = a.Version
		}
	}
}

// lease takes a job of the queue jobs, once that has a coordinator.
func (f *fixture) lease(b api) (ticket *brokerapi.Ticket, err error) {
	f.Until("a job is leased or refused", func() bool {
		var leased *brokerapi.Leased
		leased, err = b.Lease(f.t.Context(), &brokerapi.LeaseRequest{Queue: "jobs", Worker: "ada", WaitMs: 1000})
		if err != nil {
			return codeOf(err) != brokerapi.ErrorCode_NOT_OWNER
		}
		for _, job := range leased.Jobs {
			ticket = job.Ticket
		}
		return ticket != nil
	})
	return ticket, err
}

// A methodRecorder notes the last method called, so that a rule cannot stand in for another.
type methodRecorder struct {
	thrift.TClient
	method string
}

func (w *methodRecorder) Call(ctx context.Context, method string, args, result thrift.TStruct) (thrift.ResponseMeta, error) {
	w.method = method
	return w.TClient.Call(ctx, method, args, result)
}

func TestEveryCallOfTheBrokerTakesItsRight(t *testing.T) {
	f := start(t)
	rules := f.rules()
	for method := range brokerapi.NewBrokerProcessor(nil).ProcessorMap() {
		if !slices.ContainsFunc(rules, func(r rule) bool { return r.method == method }) {
			t.Errorf("%s has no rule", method)
		}
	}
	revoked := f.createToken(rights{Admin: on("")})
	f.revoke(revoked)
	secrets := make(map[string]string)
	secretOf := func(r rights) string {
		key := fmt.Sprintf("%q%q%q", r.Produce, r.Consume, r.Admin)
		if secrets[key] == "" {
			secrets[key] = f.createToken(r).secret
		}
		return secrets[key]
	}
	wrong, conns := authtoken.New(), make(map[string]*methodRecorder)

	for _, r := range rules {
		// Calls go to the broker that must forward them.
		try := func(who, secret string, want brokerapi.ErrorCode) {
			// One without a valid token is soon closed, so it serves one call.
			if conns[secret] == nil || want == brokerapi.ErrorCode_UNAUTHENTICATED {
				conns[secret] = &methodRecorder{TClient: f.conn(f.other, f.clientTLS(f.Secrets.Dir), secret)}
			}
			call := r.call
			if r.method == "authenticate" {
				call = func(b api) error { return b.Authenticate(t.Context(), secret) }
			}
			err := call(brokerapi.NewBrokerClient(conns[secret]))
			if codeOf(err) != want || want == 0 && err != nil || conns[secret].method != r.method {
				t.Errorf("%s with %s: %s gave %v, want %v", r.method, who, conns[secret].method, err, want)
			}
			if err != nil && secret != "" && strings.Contains(err.Error(), secret) {
				t.Errorf("%s with %s: the error holds the secret", r.method, who)
			}
		}
		try("no token", "", brokerapi.ErrorCode_UNAUTHENTICATED)
		try("a wrong token", wrong, brokerapi.ErrorCode_UNAUTHENTICATED)
		try("a revoked token", revoked.secret, brokerapi.ErrorCode_UNAUTHENTICATED)
		for _, weak := range r.weak {
			try(fmt.Sprintf("%+v", weak), secretOf(weak), brokerapi.ErrorCode_FORBIDDEN)
		}
		try("enough", secretOf(r.enough), r.refusal)
	}
	if end := testkit.Must(f.admin.DescribeTopic(t.Context(), "orders"))(t).Partitions[0].End; end != 2 {
		t.Errorf("%d messages are stored, and 2 were allowed", end)
	}
	if denied := f.other.Metric("quire_broker_denied_calls_total"); denied < float64(3*len(rules)) {
		t.Errorf("only %v refusals were counted", denied)
	}
}

func TestATopicOutsideTheTokenCannotBeReachedSideways(t *testing.T) {
	f := start(t)
	ctx, root := t.Context(), f.thriftClient(f.owner, f.Secrets.Token)
	b := f.thriftClient(f.other, f.createToken(rights{Admin: on("orders", "team")}).secret)
	testkit.Must(f.join(b, "ada", "orders"))(t)
	grant := testkit.Must(f.join(root, "bob", "payroll"))(t)
	f.check(root.SeekGroup(ctx, "payroll-readers", "orders", 0, nil))

	mixed := []*brokerapi.PartitionBatch{{Topic: "orders"}, {Topic: "payroll"}}
	f.wantCode(errorOf(b.Produce(ctx, &brokerapi.ProduceRequest{Batches: mixed, Direct: true})), brokerapi.ErrorCode_FORBIDDEN)
	f.wantCode(errorOf(b.Fetch(ctx, fromStart(0, "orders", "payroll"))), brokerapi.ErrorCode_FORBIDDEN)
	f.wantCode(errorOf(b.DescribeTopic(ctx, "absent")), brokerapi.ErrorCode_FORBIDDEN)
	pinned := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{{Topic: "orders", TopicID: f.payroll.ID}}}
	f.wantCode(partError(b.Receive(ctx, pinned)), brokerapi.ErrorCode_TOPIC_NOT_FOUND)

	var said strings.Builder
	for what, err := range map[string]error{
		"commit by id":           errorOf(b.Commit(ctx, "team", []*brokerapi.Commit{{TopicID: f.payroll.ID, Grant: grant, Offset: 1}})),
		"commit to a future id":  errorOf(b.Commit(ctx, "team", []*brokerapi.Commit{{TopicID: 1 << 40, Grant: grant}})),
		"take a member's place":  errorOf(f.join(b, "bob", "orders")),
		"beat in a member's way": errorOf(b.Heartbeat(ctx, &brokerapi.Heartbeat{Group: "team", Member: "bob", Token: 1, Version: 1})),
		"remove a member":        b.LeaveGroup(ctx, "team", "bob", 1),
		"plan":                   b.SubmitPlan(ctx, "team", 0, nil, false),
		"delete":                 b.DeleteGroup(ctx, "team"),
	} {
		fmt.Fprintln(&said, err)
		if codeOf(err) != brokerapi.ErrorCode_FORBIDDEN {
			t.Errorf("%s: got %v", what, err)
		}
	}
	topics, groups, team := testkit.Must(b.ListTopics(ctx))(t), testkit.Must(b.ListGroups(ctx))(t), testkit.Must(b.DescribeGroup(ctx, "team", false))(t)
	if len(topics) != 1 || len(groups) != 1 || len(team.Partitions) != 1 || len(team.Members) != 2 {
		t.Errorf("got %v, %v and %v", topics, groups, team)
	}

	// As the leader and a planner, ada is due a request that names every member's topics.
	lead := &brokerapi.Heartbeat{Group: "team", Member: "ada", Token: 2, Topics: on("orders"), SessionMs: 600_000, Plans: true}
	testkit.Must(b.Heartbeat(ctx, lead))(t)
	testkit.Must(root.Heartbeat(ctx, &brokerapi.Heartbeat{Group: "team", Member: "cy", Token: 1, Topics: on("payroll")}))(t)
	f.Until("a plan is wanted", func() bool { return testkit.Must(root.Heartbeat(ctx, lead))(t).PlanRequest != nil })
	fmt.Fprintln(&said, topics, groups, team, testkit.Must(b.Heartbeat(ctx, lead))(t))
	if strings.Contains(said.String(), "payroll") {
		t.Errorf("the other topic's name is in:\n%s", &said)
	}
}

func TestAPageIsFilledWithWhatTheTokenMaySee(t *testing.T) {
	f := start(t)
	for name := range strings.FieldsSeq("a b b.1 b.2 c c.1 c.2 d d.1 e.1 f") {
		f.Propose(&metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: name}})
	}
	secret := f.createToken(rights{Produce: on("a"), Consume: on("e*", "b.1", "d"), Admin: on("b.*")}).secret
	b := brokerapi.NewPagedClient(f.thriftClient(f.other, secret).Client_())
	for page, want := range map[brokerapi.ListPage]string{
		{}:                               "b.1 b.2 d e.1",
		{Limit: 1}:                       "b.1",
		{StartAfter: "b.1", Limit: 2}:    "b.2 d",
		{StartAfter: "b.2", Limit: 1}:    "d",
		{StartAfter: "cc", Limit: 3}:     "d e.1",
		{StartAfter: "e.1", Limit: 1}:    "",
		{Prefix: "b"}:                    "b.1 b.2",
		{Prefix: "b", StartAfter: "b.1"}: "b.2",
		{Prefix: "c"}:                    "",
		{Prefix: "d", Limit: 1}:          "d",
	} {
		groups := testkit.Must(b.ListGroups(t.Context(), &page))(t)
		if got := strings.Join(xslices.Map(groups, (*brokerapi.GroupSummary).GetName), " "); got != want {
			t.Errorf("%+v: got %q, want %q", page, got, want)
		}
	}
	f.wantCode(errorOf(b.ListTopics(t.Context(), &brokerapi.ListPage{Limit: -1})), brokerapi.ErrorCode_INVALID)
}

func TestEveryPartOfABackupTakesTheRight(t *testing.T) {
	f := start(t)
	b := brokerapi.NewPagedClient(f.thriftClient(f.owner, f.createToken(rights{Consume: on("")}).secret).Client_())
	f.wantCode(errorOf(b.Backup(t.Context(), true, 1)), brokerapi.ErrorCode_FORBIDDEN)
}

func TestADeletionThatWasForbiddenIsNotAppliedLater(t *testing.T) {
	f := start(t)
	ctx, root := t.Context(), f.thriftClient(f.owner, f.Secrets.Token)
	b := f.thriftClient(f.other, f.createToken(rights{Admin: on("team")}).secret)
	f.check(root.SeekGroup(ctx, "team", "payroll", 0, []*brokerapi.CursorMove{{}}))
	call := &brokerapi.Call{ID: 7, Index: testkit.Must(b.ChangeIndex(ctx))(t)}
	try := func() error { return brokerapi.NewAdminClient(b.Client_()).DeleteGroup(ctx, "team", call) }
	f.wantCode(try(), brokerapi.ErrorCode_FORBIDDEN)

	f.check(root.DeleteTopic(ctx, "payroll", 0))
	f.wantCode(try(), brokerapi.ErrorCode_STALE_CALL)
}
