package classic

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	session          = 10 * time.Second
	rebalanceTimeout = 4 * time.Second
	// waiting is the code of a call that has no answer yet.
	waiting = classicapi.Code(-1)
)

// A script drives a group, whose store is a record in memory.
type script struct {
	*testing.T
	*Group
	now        time.Time
	record     metaapi.Group
	storeFails bool
}

func newScript(t *testing.T) *script {
	t.Helper()
	s := &script{T: t, now: time.Unix(1, 0)}
	s.failOver()
	return s
}

func (s *script) failOver() {
	s.Group = Load(s.now, &s.record, func(k *metaapi.KafkaGeneration, members []*metaapi.GroupMember) bool {
		if !s.storeFails {
			s.record.Kafka, s.record.Members = k, members
		}
		return !s.storeFails
	})
}

func (s *script) pass(d time.Duration) (expired []string) {
	s.now = s.now.Add(d + time.Millisecond)
	return s.Tick(s.now)
}

// call returns the answer, which is filled in when it comes.
func (s *script) call(r classicapi.Request) *classicapi.Answer {
	answer := &classicapi.Answer{Code: waiting}
	s.Handle(s.now, &r, func(a *classicapi.Answer) {
		if answer.Code != waiting {
			s.Errorf("%v is answered twice", r)
		}
		*answer = *a
	})
	return answer
}

func joinOf(member, instance string, topics ...string) classicapi.Request {
	metadata := (&kmsg.ConsumerMemberMetadata{Topics: topics}).AppendTo(nil)
	return classicapi.Request{
		Kind: classicapi.Kind_JOIN, Member: member, Instance: instance, ProtocolType: consumerType,
		Protocols: []*classicapi.Protocol{{Name: "range", Metadata: metadata}},
		SessionMs: int32(session.Milliseconds()), RebalanceMs: int32(rebalanceTimeout.Milliseconds()),
	}
}

// sync is a member's sync. The leader gives each member its own id as its assignment.
func (s *script) sync(joined *classicapi.Answer) *classicapi.Answer {
	r := classicapi.Request{Kind: classicapi.Kind_SYNC, Member: joined.Member, Generation: joined.Generation}
	for _, m := range joined.Members {
		r.Assignments = append(r.Assignments, &classicapi.MemberData{Member: m.Member, Data: []byte(m.Member)})
	}
	return s.call(r)
}

func (s *script) beat(joined *classicapi.Answer) *classicapi.Answer {
	return s.call(classicapi.Request{Kind: classicapi.Kind_HEARTBEAT, Member: joined.Member, Generation: joined.Generation})
}

func (s *script) want(answer *classicapi.Answer, code classicapi.Code) {
	s.Helper()
	if answer.Code != code {
		s.Fatalf("got %v, want %v", answer, code)
	}
}

// stable brings members into an empty group. An instance of "" is a dynamic member.
func (s *script) stable(instances ...string) (joins []*classicapi.Answer) {
	s.Helper()
	for _, instance := range instances {
		joins = append(joins, s.call(joinOf("", instance, "orders")))
	}
	s.pass(gatherGap)
	for _, joined := range joins {
		if synced := s.sync(joined); string(synced.Assignment) != joined.Member {
			s.Fatalf("%s is assigned %v", joined.Member, synced)
		}
	}
	return joins
}

func TestNoMemberLearnsItsAssignmentBeforeItIsStored(t *testing.T) {
	s := newScript(t)
	leader, follower := s.call(joinOf("", "")), s.call(joinOf("", ""))
	s.want(leader, waiting)
	s.pass(gatherGap)
	if len(leader.Members) != 2 || follower.Members != nil || follower.Generation != 1 || follower.Leader != leader.Member {
		t.Fatalf("the joins are answered with %v and %v", leader, follower)
	}
	synced := s.sync(follower)
	s.want(synced, waiting)
	s.storeFails = true
	s.want(s.sync(leader), classicapi.Code_REBALANCE_IN_PROGRESS)
	s.want(synced, classicapi.Code_REBALANCE_IN_PROGRESS)
}

func TestAStoredGenerationGoesOnAtAnotherCoordinator(t *testing.T) {
	s := newScript(t)
	members := s.stable("", "")
	s.failOver()
	s.want(s.beat(members[1]), classicapi.Code_NONE)
	if synced := s.sync(members[1]); string(synced.Assignment) != members[1].Member {
		t.Errorf("a repeated sync got %v", synced)
	}
	s.record.Members, s.record.Generation = s.record.Members[1:], 1
	s.failOver()
	s.want(s.beat(members[1]), classicapi.Code_REBALANCE_IN_PROGRESS)
	s.want(s.beat(members[0]), classicapi.Code_UNKNOWN_MEMBER_ID)
}

func TestMembersThatAreSilentOrLateAreRemoved(t *testing.T) {
	s := newScript(t)
	members := s.stable("", "", "")
	s.pass(session / 2)
	s.beat(members[1])
	s.beat(members[2])
	if expired := s.pass(session / 2); !slices.Equal(expired, []string{members[0].Member}) {
		t.Fatalf("%v have expired", expired)
	}
	s.want(s.beat(members[1]), classicapi.Code_REBALANCE_IN_PROGRESS)
	last := s.call(joinOf(members[2].Member, ""))
	s.want(last, waiting)
	s.pass(rebalanceTimeout)
	if last.Generation != 2 || len(last.Members) != 1 {
		t.Fatalf("the member that joined got %v", last)
	}
	s.want(s.beat(members[2]), classicapi.Code_ILLEGAL_GENERATION)
	// A leader that never syncs is late too.
	s.want(s.beat(last), classicapi.Code_NONE)
	if s.pass(rebalanceTimeout); !s.IsIdle() {
		t.Errorf("the group is %s", s.State())
	}
}

func TestARestartedStaticMemberTakesItsPlaceWithNoRebalanceUnlessItWantsOtherTopics(t *testing.T) {
	s := newScript(t)
	members := s.stable("a", "b")
	again := s.call(joinOf("", "a", "orders"))
	if again.Generation != 1 || again.Leader == again.Member || s.record.Members[0].ID != again.Member {
		t.Fatalf("the new process got %v, and %v is stored", again, s.record.Members)
	}
	if synced := s.sync(again); string(synced.Assignment) != members[0].Member {
		t.Errorf("its sync got %v", synced)
	}
	old := classicapi.Request{Kind: classicapi.Kind_HEARTBEAT, Member: members[0].Member, Instance: "a", Generation: 1}
	s.want(s.call(old), classicapi.Code_FENCED_INSTANCE_ID)
	s.want(s.beat(members[1]), classicapi.Code_NONE)

	changed := s.call(joinOf("", "a", "refunds"))
	s.want(s.beat(members[1]), classicapi.Code_REBALANCE_IN_PROGRESS)
	if s.pass(rebalanceTimeout); len(changed.Members) != 2 {
		t.Errorf("a static member that is late has lost its place: %v", changed)
	}
}

func TestAJoinNeedsAnIDAndAProtocolThatAllShare(t *testing.T) {
	s := newScript(t)
	s.stable("")
	first := joinOf("", "")
	first.TakesIDFirst = true
	offer := s.call(first)
	if s.want(offer, classicapi.Code_MEMBER_ID_REQUIRED); s.State() != Stable {
		t.Errorf("an offer has left the group %s", s.State())
	}
	s.want(s.call(joinOf("made-up", "")), classicapi.Code_UNKNOWN_MEMBER_ID)
	other := joinOf(offer.Member, "")
	other.Protocols[0].Name = "sticky"
	s.want(s.call(other), classicapi.Code_INCONSISTENT_GROUP_PROTOCOL)
	s.want(s.call(joinOf(offer.Member, "")), waiting)
}

func TestEveryCallOfARandomHistoryIsAnsweredOnceAndEveryAssignmentWasStored(t *testing.T) {
	for seed := range uint64(300) {
		rng, s := rand.New(rand.NewPCG(seed, 0)), newScript(t)
		var answers, syncs []*classicapi.Answer
		joins := []*classicapi.Answer{{}}
		for range 200 {
			joined, instance := joins[len(joins)-1-rng.IntN(min(len(joins), 4))], []string{"", "", "a", "b"}[rng.IntN(4)]
			s.storeFails = rng.IntN(10) == 0
			switch rng.IntN(12) {
			case 0:
				joins = append(joins, s.call(joinOf("", instance, "orders")))
			case 1, 2, 3:
				joins = append(joins, s.call(joinOf(joined.Member, "", []string{"orders", "refunds"}[rng.IntN(2)])))
			case 4, 5, 6, 7:
				syncs = append(syncs, s.sync(joined))
			case 8:
				answers = append(answers, s.call(classicapi.Request{Kind: classicapi.Kind_LEAVE, Member: joined.Member}))
			case 9:
				s.Close()
				s.failOver()
			default:
				s.pass(time.Duration(rng.Int64N(int64(rebalanceTimeout * 2))))
			}
			for _, synced := range syncs {
				stored := func(m *metaapi.GroupMember) bool { return slices.Equal(m.Kafka.Assignment, synced.Assignment) }
				if synced.Code == classicapi.Code_NONE && !slices.ContainsFunc(s.record.Members, stored) {
					t.Fatalf("seed %d: %q was assigned, and not stored", seed, synced.Assignment)
				}
			}
			syncs = slices.DeleteFunc(syncs, func(a *classicapi.Answer) bool { return a.Code != waiting })
		}
		for range 4 {
			s.pass(session)
		}
		unanswered := func(a *classicapi.Answer) bool { return a.Code == waiting }
		if !s.IsIdle() || slices.ContainsFunc(slices.Concat(answers, syncs, joins), unanswered) {
			t.Fatalf("seed %d: the group is still %s, or a call has no answer", seed, s.State())
		}
	}
}

func TestConsumersMessagesAreReadAsFarAsTheyGo(t *testing.T) {
	assignment := (&kmsg.ConsumerMemberAssignment{
		Topics: []kmsg.ConsumerMemberAssignmentTopic{{Topic: "orders", Partitions: []int32{3, 1}}},
	}).AppendTo(nil)
	var got []int32
	for topic, partition := range Assigned(consumerType, assignment) {
		if topic == "orders" {
			got = append(got, partition)
		}
	}
	if !slices.Equal(got, []int32{3, 1}) {
		t.Errorf("got the partitions %v", got)
	}
	if topics := Subscription(consumerType, []byte{0, 0, 0x7f, 0xff, 0xff, 0xff, 0x7f, 0xff, 'a'}); !slices.Equal(topics, []string{"a"}) {
		t.Errorf("false lengths gave %q", topics)
	}
	if topics := Subscription("connect", joinOf("", "", "orders").Protocols[0].Metadata); topics != nil {
		t.Errorf("another type of protocol gave %q", topics)
	}
}
