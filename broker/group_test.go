package broker_test

import (
	"errors"
	"testing"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testkit"
)

// join has a member of the group "billing" send heartbeats until it has been granted its part of the plan.
func (f *fixture) join(b *brokerapi.BrokerClient, member string, incarnation int64) *brokerapi.Assignment {
	f.t.Helper()
	beat := &brokerapi.Heartbeat{
		Group: "billing", Member: member, Token: incarnation, Topics: []string{"orders"}, WaitMs: 1000,
	}
	var assignment *brokerapi.Assignment
	f.Await(member+" has its grants", func() (err error) {
		if assignment, err = b.Heartbeat(f.ctx, beat); err != nil {
			return err
		}
		beat.Version = assignment.Version
		if !assignment.Settled {
			return errors.New("its assignment is not settled")
		}
		return nil
	})
	return assignment
}

// commit returns the error of one commit in the group "billing".
func (f *fixture) commit(grant *brokerapi.Grant, offset int64) error {
	f.t.Helper()
	commit := &brokerapi.Commit{TopicID: grant.TopicID, Partition: grant.Partition, Grant: grant.Number, Offset: offset}
	return fault.OrNil(testkit.Must(f.other.Commit(f.ctx, "billing", []*brokerapi.Commit{commit}))(f.t)[0].Error)
}

func TestACommitMovesTheCursorOnlyWithinThePartition(t *testing.T) {
	f := start(t)
	f.send(0, "a", "b", "c")
	grant := f.join(f.other, "m", 1).Grants[0]
	testkit.Check(t, f.commit(grant, 2))
	f.wantCode(f.commit(grant, 4), fault.OffsetOutOfRange)
	f.Until("a heartbeat shows the commit", func() bool {
		beat := &brokerapi.Heartbeat{Group: "billing", Member: "m", Token: 1, Version: 2}
		return testkit.Must(f.other.Heartbeat(f.ctx, beat))(t).Grants[0].Offset == 2
	})
	pastTheEnd := []*brokerapi.CursorMove{{Offset: 4}}
	f.wantCode(f.owner.SeekGroup(f.ctx, "billing", "orders", 0, pastTheEnd), fault.OffsetOutOfRange)

	for _, b := range []*brokerapi.BrokerClient{f.owner, f.other} {
		d := testkit.Must(b.DescribeGroup(f.ctx, "billing", false))(t)
		if p := d.Partitions[0]; d.Leader != "m" || p.Member != "m" || p.Committed != 2 || p.Lag != 1 {
			t.Errorf("got %v", d)
		}
	}
}

func TestAProcessThatJoinsUnderAMembersIDFencesTheOldOne(t *testing.T) {
	f := start(t)
	f.send(0, "a")
	// Only one broker is the coordinator, so one of the two joins is forwarded.
	old := f.join(f.owner, "m", 1)
	current := f.join(f.other, "m", 2)
	if len(current.Grants) != 2 {
		t.Fatalf("the new process has %v", current.Grants)
	}
	beat := &brokerapi.Heartbeat{Group: "billing", Member: "m", Token: 1, Version: old.Version}
	f.wantCode(errorOf(f.other.Heartbeat(f.ctx, beat)), fault.MemberReplaced)
	f.wantCode(f.commit(old.Grants[0], 1), fault.StaleGrant)
	testkit.Check(t, f.commit(current.Grants[0], 1))

	f.wantCode(f.other.DeleteGroup(f.ctx, "billing"), fault.GroupInUse)
	testkit.Check(t, f.other.LeaveGroup(f.ctx, "billing", "m", 2))
	testkit.Check(t, f.other.DeleteGroup(f.ctx, "billing"))
	f.wantCode(errorOf(f.other.Heartbeat(f.ctx, beat)), fault.UnknownMember)
}

func TestAGroupWhoseLastMemberHasLeftIsDescribedAndJoinedAgain(t *testing.T) {
	f := start(t)
	f.send(0, "a")
	assignment := f.join(f.owner, "m", 1)
	testkit.Check(t, f.commit(assignment.Grants[0], 1))
	testkit.Check(t, f.owner.LeaveGroup(f.ctx, "billing", "m", 1))

	for _, b := range []*brokerapi.BrokerClient{f.owner, f.other} {
		if d := testkit.Must(b.DescribeGroup(f.ctx, "billing", false))(t); len(d.Members) != 0 || d.Partitions[0].Committed != 1 {
			t.Errorf("got %v", d)
		}
		_, err := b.Heartbeat(f.ctx, &brokerapi.Heartbeat{Group: "billing", Member: "m", Token: 1, Version: assignment.Version})
		f.wantCode(err, fault.UnknownMember)
	}
	if grants := f.join(f.other, "n", 2).Grants; len(grants) != 2 || grants[0].Offset != 1 {
		t.Errorf("the next member was granted %v", grants)
	}
}
