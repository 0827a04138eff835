package access_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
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
		stranger = rights{Admin: on("payroll", "orders2", "rders")}
		producer = rights{Produce: on("ord*")}
		consumer = rights{Consume: on("orders")}
		member   = rights{Consume: on("orders", "crew")}
		manager  = rights{Admin: on("new*")}
		taker    = rights{Consume: on("jobs")}
		foreman  = rights{Admin: on("jobs")}
		operator = rights{Admin: on("")}

		worker       = rights{Produce: on(""), Consume: on("")}
		notProducers = []rights{stranger, {Consume: on("")}}
		notConsumers = []rights{stranger, {Produce: on("")}}
		notMembers   = []rights{consumer, {Admin: on("crew"), Produce: on("")}}
		notTakers    = []rights{{Admin: on("orders")}, {Produce: on("")}}
		notForemen   = []rights{{Admin: on("orders", "jobs.dead")}, worker}
		notManagers  = []rights{stranger, worker}
		notOperators = []rights{worker, {Admin: on("orders", "new", "token", "made")}}
	)
	var builder record.Builder
	builder.Add(record.Record{Value: []byte("lamp")})
	batch, hash := builder.Build(false), authtoken.HashOf(authtoken.New())
	var grant int64
	var ticket *brokerapi.Ticket

	return []rule{
		{method: "authenticate", enough: producer}, // Its call depends on the secret.
		{"changeIndex", func(b api) error { return only(b.ChangeIndex(ctx)) }, producer, nil, 0},
		{"createTopic", func(b api) error {
			return only(b.CreateTopic(ctx, &brokerapi.CreateTopicRequest{Name: "news", Settings: &brokerapi.TopicSettings{Replicas: 1}}))
		}, manager, notManagers, 0},
		{"alterTopic", func(b api) error {
			return only(b.AlterTopic(ctx, &brokerapi.AlterTopicRequest{Topic: "news", Settings: &brokerapi.TopicSettings{RetentionMs: -1}}))
		}, manager, notManagers, 0},
		{"resizeTopic", func(b api) error { return only(b.ResizeTopic(ctx, "news", 0, 2)) }, manager, notManagers, 0},
		{"deleteTopic", func(b api) error { return b.DeleteTopic(ctx, "news", 0) }, manager, notManagers, 0},
		{"listTopics", func(b api) error { return only(b.ListTopics(ctx)) }, producer, nil, 0},
		{"describeTopic", func(b api) error { return only(b.DescribeTopic(ctx, "orders")) }, producer, []rights{stranger}, 0},
		{"route", func(b api) error { return only(b.Route(ctx, "orders", 0)) }, consumer, []rights{stranger}, 0},
		{"seek", func(b api) error {
			return partFault(b.Seek(ctx, &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{{Topic: "orders"}}}))
		}, producer, []rights{stranger}, 0},
		{"issueProducer", func(b api) error { return only(b.IssueProducer(ctx, 0)) }, producer, []rights{consumer}, 0},
		{"produce", func(b api) error {
			return partFault(b.Produce(ctx, &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{{Topic: "orders", Batch: batch}}}))
		}, producer, notProducers, 0},
		{"send", func(b api) error {
			return partFault(b.Send(ctx, &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{}}}))
		}, producer, notProducers, 0},
		{"fetch", func(b api) error {
			response, err := b.Fetch(ctx, fromStart(0, "orders"))
			if err != nil {
				return err
			}
			return partFault(response.Results, nil)
		}, consumer, notConsumers, 0},
		{"receive", func(b api) error { return partFault(b.Receive(ctx, fromStart(0, "orders"))) }, consumer, notConsumers, 0},
		{"seekGroup", func(b api) error {
			return b.SeekGroup(ctx, "crew", "orders", 0, []*brokerapi.CursorMove{{Offset: 1}})
		}, member, notMembers, 0},
		{"heartbeat", func(b api) (err error) {
			grant, err = f.join(b, "ada", "orders")
			return err
		}, member, notMembers, 0},
		{"submitPlan", func(b api) error { return b.SubmitPlan(ctx, "crew", 0, nil, false) }, member, notMembers, 0},
		{"commit", func(b api) error {
			return partFault(b.Commit(ctx, "crew", []*brokerapi.Commit{{TopicID: f.orders.ID, Grant: grant, Offset: 2}}))
		}, member, notMembers, 0},
		{"listGroups", func(b api) error { return only(b.ListGroups(ctx)) }, producer, nil, 0},
		{"describeGroup", func(b api) error { return only(b.DescribeGroup(ctx, "crew", false)) }, rights{Consume: on("crew")}, notConsumers, 0},
		{"leaveGroup", func(b api) error { return b.LeaveGroup(ctx, "crew", "ada", 1) }, member, notMembers, 0},
		{"deleteGroup", func(b api) error { return b.DeleteGroup(ctx, "crew") },
			rights{Admin: on("crew"), Consume: on("orders")}, []rights{worker, notMembers[1]}, 0},
		{"deleteCursors", func(b api) error { return b.DeleteCursors(ctx, "crew", "orders", 0) },
			rights{Admin: on("crew"), Consume: on("orders")}, []rights{worker, {Admin: on("crew")}}, brokerapi.ErrorCode_GROUP_NOT_FOUND},
		{"createQueue", func(b api) error {
			return only(b.CreateQueue(ctx, "jobs", &brokerapi.QueueSettings{Topic: "orders", DeadLetter: "failed"}, 0))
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
		}, taker, notTakers, 0},
		{"settle", func(b api) error {
			failures, err := b.Settle(ctx, &brokerapi.SettleRequest{Queue: "jobs", Settlements: []*brokerapi.Settlement{{Ticket: ticket, Action: brokerapi.Action_ACK}}})
			if len(failures) > 0 {
				return failures[0].Error
			}
			return err
		}, taker, notTakers, 0},
		{"describeQueue", func(b api) error { return only(b.DescribeQueue(ctx, "jobs", false)) }, taker, notTakers, 0},
		{"redriveQueue", func(b api) error { return only(b.RedriveQueue(ctx, "jobs", 0)) }, foreman, notForemen, 0},
		{"deleteQueue", func(b api) error { return b.DeleteQueue(ctx, "jobs", 0) }, foreman, notForemen, 0},
		{"clusterStatus", func(b api) error { return only(b.ClusterStatus(ctx)) }, rights{Consume: on("")}, []rights{stranger}, 0},
		{"movePartition", func(b api) error { return b.MovePartition(ctx, "orders", 0, 0, f.other.Addr()) }, operator, notOperators, 0},
		{"drainNode", func(b api) error { return only(b.DrainNode(ctx, f.owner.Addr(), true)) }, operator, notOperators, 0},
		{"forgetNode", func(b api) error { return only(b.ForgetNode(ctx, "nobody", false)) }, operator, notOperators, brokerapi.ErrorCode_INVALID},
		{"backup", func(b api) error { return only(b.Backup(ctx)) }, operator, notOperators, 0},
		{"createToken", func(b api) error {
			return only(b.CreateToken(ctx, &brokerapi.Token{Name: "made", Produce: on("orders")}, hash[:]))
		}, operator, notOperators, 0},
		{"listTokens", func(b api) error { return only(b.ListTokens(ctx)) }, operator, notOperators, 0},
		{"revokeToken", func(b api) error { return b.RevokeToken(ctx, "made", 0) }, operator, notOperators, 0},
	}
}

// partFault returns the error of a call, or else that of its one part.
func partFault[T interface{ GetError() *brokerapi.QuireError }](parts []T, err error) error {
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

// join makes a member of the group crew, under the token 1, and returns its first grant.
func (f *fixture) join(b api, member, topic string) (int64, error) {
	beat := &brokerapi.Heartbeat{Group: "crew", Member: member, Token: 1, Topics: on(topic), SessionMs: 600_000, WaitMs: 1000}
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

// A witness notes the last method called, so that a rule cannot stand in for another.
type witness struct {
	thrift.TClient
	method string
}

func (w *witness) Call(ctx context.Context, method string, args, result thrift.TStruct) (thrift.ResponseMeta, error) {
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
	revoked := f.mint(rights{Admin: on("")})
	f.revoke(revoked)
	secrets := make(map[string]string)
	secretOf := func(r rights) string {
		key := fmt.Sprintf("%q%q%q", r.Produce, r.Consume, r.Admin)
		if secrets[key] == "" {
			secrets[key] = f.mint(r).secret
		}
		return secrets[key]
	}
	wrong, conns := authtoken.New(), make(map[string]*witness)

	for _, r := range rules {
		// Calls go to the broker that must forward them.
		try := func(who, secret string, want brokerapi.ErrorCode) {
			// One without a valid token is soon closed, so it serves one call.
			if conns[secret] == nil || want == brokerapi.ErrorCode_UNAUTHENTICATED {
				conns[secret] = &witness{TClient: f.conn(f.other, f.trusting(f.Secrets.Dir), secret)}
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
	if end := must(f.admin.DescribeTopic(t.Context(), "orders"))(t).Partitions[0].End; end != 2 {
		t.Errorf("%d messages are stored, and 2 were allowed", end)
	}
	if denied := f.other.Metric("quire_broker_denied_calls_total"); denied < float64(3*len(rules)) {
		t.Errorf("only %v refusals were counted", denied)
	}
}

func TestATopicOutsideTheTokenCannotBeReachedSideways(t *testing.T) {
	f := start(t)
	ctx, root := t.Context(), f.bare(f.owner, f.Secrets.Token)
	b := f.bare(f.other, f.mint(rights{Admin: on("orders", "crew")}).secret)
	must(f.join(b, "ada", "orders"))(t)
	grant := must(f.join(root, "bob", "payroll"))(t)
	f.check(root.SeekGroup(ctx, "payroll-readers", "orders", 0, nil))

	mixed := []*brokerapi.PartitionBatch{{Topic: "orders"}, {Topic: "payroll"}}
	f.wantCode(only(b.Produce(ctx, &brokerapi.ProduceRequest{Batches: mixed, Direct: true})), brokerapi.ErrorCode_FORBIDDEN)
	f.wantCode(only(b.Fetch(ctx, fromStart(0, "orders", "payroll"))), brokerapi.ErrorCode_FORBIDDEN)
	f.wantCode(only(b.DescribeTopic(ctx, "absent")), brokerapi.ErrorCode_FORBIDDEN)
	pinned := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{{Topic: "orders", TopicID: f.payroll.ID}}}
	f.wantCode(partFault(b.Receive(ctx, pinned)), brokerapi.ErrorCode_TOPIC_NOT_FOUND)

	var said strings.Builder
	for what, err := range map[string]error{
		"commit by id":           only(b.Commit(ctx, "crew", []*brokerapi.Commit{{TopicID: f.payroll.ID, Grant: grant, Offset: 1}})),
		"commit to a future id":  only(b.Commit(ctx, "crew", []*brokerapi.Commit{{TopicID: 1 << 40, Grant: grant}})),
		"take a member's place":  only(f.join(b, "bob", "orders")),
		"beat in a member's way": only(b.Heartbeat(ctx, &brokerapi.Heartbeat{Group: "crew", Member: "bob", Token: 1, Version: 1})),
		"remove a member":        b.LeaveGroup(ctx, "crew", "bob", 1),
		"plan":                   b.SubmitPlan(ctx, "crew", 0, nil, false),
		"delete":                 b.DeleteGroup(ctx, "crew"),
	} {
		if fmt.Fprintln(&said, err); codeOf(err) != brokerapi.ErrorCode_FORBIDDEN {
			t.Errorf("%s: got %v", what, err)
		}
	}
	topics, groups, crew := must(b.ListTopics(ctx))(t), must(b.ListGroups(ctx))(t), must(b.DescribeGroup(ctx, "crew", false))(t)
	if len(topics) != 1 || len(groups) != 1 || len(crew.Partitions) != 1 || len(crew.Members) != 2 {
		t.Errorf("got %v, %v and %v", topics, groups, crew)
	}

	// As the leader and a planner, ada is due a request that names every member's topics.
	lead := &brokerapi.Heartbeat{Group: "crew", Member: "ada", Token: 2, Topics: on("orders"), SessionMs: 600_000, Plans: true}
	must(b.Heartbeat(ctx, lead))(t)
	must(root.Heartbeat(ctx, &brokerapi.Heartbeat{Group: "crew", Member: "cy", Token: 1, Topics: on("payroll")}))(t)
	f.Until("a plan is wanted", func() bool { return must(root.Heartbeat(ctx, lead))(t).PlanRequest != nil })
	if fmt.Fprintln(&said, topics, groups, crew, must(b.Heartbeat(ctx, lead))(t)); strings.Contains(said.String(), "payroll") {
		t.Errorf("the other topic's name is in:\n%s", &said)
	}
}

func TestADeletionThatWasForbiddenIsNotAppliedLater(t *testing.T) {
	f := start(t)
	ctx, root := t.Context(), f.bare(f.owner, f.Secrets.Token)
	b := f.bare(f.other, f.mint(rights{Admin: on("crew")}).secret)
	f.check(root.SeekGroup(ctx, "crew", "payroll", 0, []*brokerapi.CursorMove{{}}))
	call := &brokerapi.Call{ID: 7, Index: must(b.ChangeIndex(ctx))(t)}
	try := func() error { return brokerapi.NewAdminClient(b.Client_()).DeleteGroup(ctx, "crew", call) }
	f.wantCode(try(), brokerapi.ErrorCode_FORBIDDEN)

	f.check(root.DeleteTopic(ctx, "payroll", 0))
	f.wantCode(try(), brokerapi.ErrorCode_STALE_CALL)
}
