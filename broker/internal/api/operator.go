package api

import (
	"cmp"
	"context"
	"strconv"
	"strings"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// MovePartition names a partition's heir, and waits until that has opened a ledger.
func (h *Handler) MovePartition(ctx context.Context, name string, topicID int64, id int32, addr string) error {
	locator := locator{Handler: h}
	subject := topicSubject(name, "owner", strconv.Itoa(int(id)))
	receipt, err := locator.change(ctx, subject, func() (*metaapi.Command, *fault.Error) {
		return locator.move(ctx, name, topicID, id, addr)
	})
	if err != nil {
		return err
	}
	err = fault.Unknown(fault.New(fault.Unavailable, "partition %d of %s is not yet served by %s", id, name, addr))
	h.await(ctx, func(s *meta.State) bool {
		topic := s.TopicNamed(name)
		p := s.Partition(meta.PartitionKey{Topic: cmp.Or(topic, &metaapi.Topic{}).ID, Partition: id})
		heir, absent := brokerAt(s, addr)
		switch {
		case p != nil && absent == nil && cmp.Or(p.NextOwner, p.Owner) == heir:
			// Ledger ids and epochs are of one sequence.
			if p.NextOwner != "" || p.LastLedger <= p.Epoch && !meta.Removed(topic, p) {
				return false
			}
			err = nil
		case receipt.Index != 0 && s.ChangedSince(receipt.Index, subject):
			// The move was made, and a later call has had its way.
			err = nil
		default:
			err = forCaller(ctx, fault.New(fault.StaleCall, "partition %d of %s did not stay with %s", id, name, addr))
		}
		return true
	})
	return thrown(err)
}

// move returns the command that hands a partition to the broker at an address, or nil if that has it.
func (l *locator) move(
	ctx context.Context, name string, topicID int64, id int32, addr string,
) (command *metaapi.Command, _ *fault.Error) {
	t, err := l.partition(ctx, name, topicID, id)
	if err != nil {
		return nil, err
	}
	l.Mirror.View(func(s *meta.State) {
		var heir string
		heir, err = brokerAt(s, addr)
		p := s.Partition(meta.PartitionKey{Topic: t.topic.ID, Partition: id})
		if p != nil && (p.Owner != heir || p.NextOwner != "") {
			claim := &metaapi.Claim{Topic: p.Topic, Partition: id, Epoch: p.Epoch}
			command = &metaapi.Command{Move: &metaapi.Move{Claim: claim, NextOwner: heir}}
		}
	})
	return command, err
}

// brokerAt returns the id of the live broker that has an address or id.
func brokerAt(s *meta.State, addr string) (string, *fault.Error) {
	for _, n := range s.Nodes(metaapi.Role_BROKER) {
		if n.Live && (n.Address == addr || n.ID == addr) {
			return n.ID, nil
		}
	}
	return "", fault.New(fault.Invalid, "no live broker is at %q; the brokers are at %s", addr, strings.Join(liveBrokers(s), ", "))
}

// DrainNode passes a drain on to the controller.
func (h *Handler) DrainNode(ctx context.Context, node string, cancel bool) (*brokerapi.Drain, error) {
	d, err := askController(ctx, h, (*metaapi.MetastoreClient).Drain, node, cancel)
	if err != nil {
		return nil, err
	}
	return &brokerapi.Drain{
		Role: brokerapi.Role(d.Node.Role), ID: d.Node.ID, Address: d.Node.Address,
		Done: d.Done, Remaining: d.Remaining, RemainingBytes: d.RemainingBytes, Note: d.Note,
		Cancelled: !d.Done && !d.Node.Draining,
	}, nil
}

// ForgetNode passes a forgetting on to the controller.
func (h *Handler) ForgetNode(ctx context.Context, node string, confirm bool) (*brokerapi.Forgetting, error) {
	f, err := askController(ctx, h, (*metaapi.MetastoreClient).Forget, node, confirm)
	if err != nil {
		return nil, err
	}
	forgetting := &brokerapi.Forgetting{Role: brokerapi.Role(f.Node.Role), ID: f.Node.ID, Address: f.Node.Address}
	for _, l := range f.Losses {
		forgetting.Losses = append(forgetting.Losses,
			&brokerapi.Loss{Topic: l.Topic, Partition: l.Partition, FirstOffset: l.FirstOffset, NextOffset: l.EndOffset})
	}
	return forgetting, nil
}

// A nodeMethod is one of the controller's methods that change a node: Drain or Forget.
type nodeMethod[T any] func(
	*metaapi.MetastoreClient, context.Context, string, string, bool, *metaapi.Call,
) (*T, error)

// askController passes a call on to the controller, which makes its command.
func askController[T any](
	ctx context.Context, h *Handler, method nodeMethod[T], node string, flag bool,
) (*T, *fault.Error) {
	locator := locator{Handler: h}
	call, refusal := locator.call(ctx, nodesSubject)
	if refusal != nil {
		return nil, refusal
	}
	ctx, cancel := h.Mirror.WithTimeout(ctx, commandTime)
	defer cancel()
	result, err := meta.Call(ctx, h.Metastore, func(api *metaapi.MetastoreClient, cluster string) (*T, error) {
		return method(api, ctx, cluster, node, flag, call)
	})
	if err != nil {
		return nil, forCaller(ctx, metastoreFault(err))
	}
	return result, nil
}

// Backup returns the mirror, which is a state that the metastore once had. So a
// backup can be taken even after the metastore has been lost.
func (h *Handler) Backup(ctx context.Context) (*brokerapi.Backup, error) {
	backup := &brokerapi.Backup{OutOfTouch: !h.sync(ctx)}
	var export *metaapi.Update
	h.Mirror.View(func(s *meta.State) { export = s.Export() })
	if export.Version == 0 {
		return nil, errNoMetastore()
	}
	var err error
	backup.Data, err = meta.EncodeBackup(export)
	return backup, err
}
