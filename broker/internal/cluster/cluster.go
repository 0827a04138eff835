// Package cluster serves an operator's calls on the cluster as a whole: its status and backup,
// moving a partition, and draining or forgetting a node.
//
// The controller decides about nodes. The status and the backup work without it, from the broker's mirror.
package cluster

import (
	"cmp"
	"context"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/paging"
)

// A Service serves those calls. Every exported field is required.
type Service struct {
	Mirror    *meta.Mirror
	Metastore *meta.Client
	Router    *route.Router

	// backups counts those that have begun and not ended, and parts holds those that wait for their callers.
	backups atomic.Int32
	parts   paging.Sessions[backupPart]
}

// ChangeIndex returns the index that a client begins a change with.
func (s *Service) ChangeIndex(ctx context.Context) (int64, error) {
	index, err := catalog.New(s.Mirror).ChangeIndex(ctx)
	return index, fault.OrNil(err)
}

// Status returns the controller's view of the cluster, or else the nodes as this broker last knew them.
func (s *Service) Status(ctx context.Context) *brokerapi.ClusterStatus {
	health := s.health(ctx)
	status := &brokerapi.ClusterStatus{
		Healthy: len(health.Problems) == 0, Problems: health.Problems, UnderReplicated: health.UnderReplicated,
	}
	s.Mirror.View(func(state *meta.State) { status.Format = state.Format() })
	for _, n := range health.Nodes {
		row := &brokerapi.NodeStatus{
			ID: n.Node.ID, Address: n.Node.Address, Version: n.Node.Version, Format: n.Node.Format,
			Live: n.Node.Live, Draining: n.Node.Draining, Note: n.Note,
		}
		switch n.Node.Role {
		case metaapi.Role_BROKER:
			status.Brokers = append(status.Brokers, row)
		case metaapi.Role_BOOKIE:
			row.Writable = meta.TakesWrites(n.Node)
			status.Bookies = append(status.Bookies, row)
		case metaapi.Role_METASTORE:
			row.ID = n.Node.Name
			row.Leader = n.Leader
			status.Metastore = append(status.Metastore, row)
		}
	}
	return status
}

func (s *Service) health(ctx context.Context) *metaapi.Health {
	if s.Mirror.Connected() {
		ctx, cancel := s.Mirror.WithTimeout(ctx, catalog.RefreshTimeout)
		defer cancel()
		if health, err := s.Metastore.Health(ctx); err == nil {
			return health
		}
	}
	health := &metaapi.Health{
		Problems: []string{"the broker can reach no metastore leader; nodes are shown as it last knew them"},
	}
	s.Mirror.View(func(state *meta.State) {
		for _, role := range []metaapi.Role{metaapi.Role_BROKER, metaapi.Role_BOOKIE, metaapi.Role_METASTORE} {
			for _, n := range state.Nodes(role) {
				health.Nodes = append(health.Nodes, &metaapi.NodeHealth{Node: n, Note: "as last known"})
			}
		}
	})
	return health
}

// MovePartition makes the broker at an address a partition's next owner, and waits until it has opened a ledger.
func (s *Service) MovePartition(ctx context.Context, name string, topicID int64, id int32, addr string) error {
	cat := catalog.New(s.Mirror)
	subject := meta.Subject("topic", name, "owner", strconv.Itoa(int(id)))
	receipt, err := cat.Change(ctx, subject, func() (*metaapi.Command, *fault.Error) {
		owner, err := s.Router.Owner(ctx, cat, &brokerapi.Position{Topic: name, TopicID: topicID, Partition: id}, false)
		if err != nil {
			return nil, err
		}
		return s.moveCommand(meta.PartitionKey{Topic: owner.Topic.ID, Partition: id}, addr)
	})
	if err != nil {
		return err
	}
	err = fault.Unknown(fault.New(fault.Unavailable, "partition %d of %s is not yet served by %s", id, name, addr))
	cat.Await(ctx, func(state *meta.State) bool {
		topic := state.TopicNamed(name)
		p := state.Partition(meta.PartitionKey{Topic: cmp.Or(topic, &metaapi.Topic{}).ID, Partition: id})
		broker, missing := liveBrokerAt(state, addr)
		switch {
		case p != nil && missing == nil && cmp.Or(p.NextOwner, p.Owner) == broker:
			// Ledger ids and epochs come from one sequence, so a ledger of this epoch has the greater number.
			if p.NextOwner != "" || p.LastLedger <= p.Epoch && !meta.Removed(topic, p) {
				return false
			}
			err = nil
		case receipt.Index != 0 && state.ChangedSince(receipt.Index, subject):
			// The move was made, and a later call has changed the partition again.
			err = nil
		default:
			err = catalog.ForClient(ctx, fault.New(fault.StaleCall, "partition %d of %s did not stay with %s", id, name, addr))
		}
		return true
	})
	return fault.OrNil(err)
}

// moveCommand returns the command that hands a partition to the broker at an address, or nil if that owns it.
func (s *Service) moveCommand(key meta.PartitionKey, addr string) (command *metaapi.Command, err *fault.Error) {
	s.Mirror.View(func(state *meta.State) {
		var broker string
		broker, err = liveBrokerAt(state, addr)
		if p := state.Partition(key); p != nil && (p.Owner != broker || p.NextOwner != "") {
			claim := &metaapi.Claim{Topic: p.Topic, Partition: p.ID, Epoch: p.Epoch}
			command = &metaapi.Command{Move: &metaapi.Move{Claim: claim, NextOwner: broker}}
		}
	})
	return command, err
}

// liveBrokerAt returns the id of the live broker that has an address or id.
func liveBrokerAt(s *meta.State, addr string) (string, *fault.Error) {
	for _, n := range s.Nodes(metaapi.Role_BROKER) {
		if n.Live && (n.Address == addr || n.ID == addr) {
			return n.ID, nil
		}
	}
	return "", fault.New(fault.Invalid,
		"no live broker is at %q; the brokers are at %s", addr, strings.Join(route.LiveBrokers(s), ", "))
}

// DrainNode asks the controller to start or cancel the emptying of a node, and returns how far that has got.
func (s *Service) DrainNode(ctx context.Context, node string, cancel bool) (*brokerapi.Drain, error) {
	d, err := callController(ctx, s, (*metaapi.MetastoreClient).Drain, node, cancel)
	if err != nil {
		return nil, err
	}
	return &brokerapi.Drain{
		Role: brokerapi.Role(d.Node.Role), ID: d.Node.ID, Address: d.Node.Address,
		Done: d.Done, Remaining: d.Remaining, RemainingBytes: d.RemainingBytes, Note: d.Note,
		Cancelled: !d.Done && !d.Node.Draining,
	}, nil
}

// ForgetNode asks the controller to list what would be lost with a dead node and, if confirmed, to remove the node.
func (s *Service) ForgetNode(ctx context.Context, node string, confirm bool) (*brokerapi.Forgetting, error) {
	f, err := callController(ctx, s, (*metaapi.MetastoreClient).Forget, node, confirm)
	if err != nil {
		return nil, err
	}
	reply := &brokerapi.Forgetting{Role: brokerapi.Role(f.Node.Role), ID: f.Node.ID, Address: f.Node.Address}
	for _, l := range f.Losses {
		reply.Losses = append(reply.Losses,
			&brokerapi.Loss{Topic: l.Topic, Partition: l.Partition, FirstOffset: l.FirstOffset, NextOffset: l.EndOffset})
	}
	return reply, nil
}

// A nodeMethod is one of the controller's methods that change a node: Drain or Forget.
type nodeMethod[T any] func(*metaapi.MetastoreClient, context.Context, string, string, bool, *metaapi.Call) (*T, error)

// callController passes a client's call on to the controller, which prepares its command.
func callController[T any](ctx context.Context, s *Service, method nodeMethod[T], node string, flag bool) (*T, error) {
	// All such calls share one subject, since an address may come to mean another node.
	call, refusal := catalog.New(s.Mirror).BeginCall(ctx, "nodes")
	if refusal != nil {
		return nil, refusal
	}
	ctx, cancel := s.Mirror.WithTimeout(ctx, catalog.CommandTimeout)
	defer cancel()
	result, err := meta.CallLeader(ctx, s.Metastore, func(api *metaapi.MetastoreClient, cluster string) (*T, error) {
		return method(api, ctx, cluster, node, flag, call)
	})
	if err != nil {
		return nil, catalog.ForClient(ctx, fault.FromMetastore(err))
	}
	return result, nil
}
