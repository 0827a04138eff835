package client

import (
	"context"
	"errors"
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A Planner shares out a group's partitions, by setting the Member of each share
// to one that subscribes to its topic. Members come in order of id, and shares
// topic by topic, in order of partition.
//
// It runs on a goroutine of its own, and Close waits for it. If it takes over
// 5 seconds or its plan is wrong, the coordinator makes a sticky one.
type Planner func(members []GroupMember, shares []Share)

// A Share is a partition and the member that is to read it.
type Share struct {
	Topic     string
	Partition int
	// Member comes as it is in the current plan, and is empty if there is none.
	Member string
	// Removed says that a resize has removed the partition, so that it has
	// little left to read.
	Removed bool
}

// PlanRange gives each member a run of consecutive partitions of each of its
// topics. Topics with the same size and subscribers are split alike, so equal
// keys meet in one member.
func PlanRange(members []GroupMember, shares []Share) {
	type kind struct {
		topic   string
		removed bool
	}
	runs := make(map[kind][]*Share)
	for i, s := range shares {
		k := kind{s.Topic, s.Removed}
		runs[k] = append(runs[k], &shares[i])
	}
	for k, run := range runs {
		takers := subscribers(members, k.topic)
		if len(takers) == 0 {
			continue
		}
		for i, s := range run {
			s.Member = members[takers[i*len(takers)/len(run)]].ID
		}
	}
}

// PlanRoundRobin deals the partitions of all topics to the members in turn.
func PlanRoundRobin(members []GroupMember, shares []Share) {
	var (
		topic  string
		takers []int
		turn   int
	)
	for _, removed := range []bool{false, true} {
		for i, s := range shares {
			if s.Topic != topic {
				topic, takers = s.Topic, subscribers(members, s.Topic)
			}
			if s.Removed == removed && len(takers) > 0 {
				next, _ := slices.BinarySearch(takers, turn)
				taker := takers[next%len(takers)]
				shares[i].Member, turn = members[taker].ID, taker+1
			}
		}
	}
}

// subscribers returns the places of the members that read a topic.
func subscribers(members []GroupMember, topic string) (places []int) {
	for i, m := range members {
		if slices.Contains(m.Topics, topic) {
			places = append(places, i)
		}
	}
	return places
}

func (s *session) keepPlanning() {
	for {
		select {
		case request := <-s.planDue:
			s.plan(request)
		case <-s.life.Done():
			return
		}
	}
}

// plan answers a request. If that cannot be done, the coordinator does without.
func (s *session) plan(request *brokerapi.PlanRequest) {
	shares := convert(request.Shares, func(s *brokerapi.Share) Share { return Share{s.Topic, int(s.Partition), s.Member, s.Removed} })
	s.cfg.Plan(membersFrom(request.Members), shares)
	plan := convert(shares, func(s Share) *brokerapi.Share {
		return &brokerapi.Share{Topic: s.Topic, Partition: int32(s.Partition), Member: s.Member, Removed: s.Removed}
	})
	err := s.client.call(s.life, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		return b.SubmitPlan(ctx, s.cfg.Group, request.ID, plan, false)
	})
	if errors.Is(err, ErrInvalid) {
		s.member.Warn(errorf(ErrInvalid, "the plan for group %q was refused: %v", s.cfg.Group, err))
	}
}
