package api

import (
	"context"
	"strings"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// MovePartition names a partition's heir, and waits until that has opened a ledger.
func (h *Handler) MovePartition(ctx context.Context, name string, topicID int64, id int32, addr string) error {
	locator := locator{Handler: h}
	if !locator.fresh(ctx) {
		return errNoMetastore()
	}
	t, err := locator.partition(ctx, name, topicID, id)
	if err != nil {
		return err
	}
	key := meta.PartitionKey{Topic: t.topic.ID, Partition: id}
	var p *metaapi.Partition
	var heir string
	h.Mirror.View(func(s *meta.State) {
		p = s.Partition(key)
		heir, err = brokerAt(s, addr)
	})
	if err == nil && p != nil && (p.Owner != heir || p.Heir != "") {
		claim := &metaapi.Claim{Topic: p.Topic, Partition: id, Epoch: p.Epoch}
		_, err = h.command(ctx, &metaapi.Command{Move: &metaapi.Move{Claim: claim, Heir: heir}})
	}
	if err != nil {
		return err
	}
	moved := false
	h.await(ctx, func(s *meta.State) bool {
		p := s.Partition(key)
		// Ledger ids and epochs are of one sequence.
		moved = p != nil && p.Owner == heir && p.Heir == "" && (p.LastLedger > p.Epoch || meta.Removed(t.topic, p))
		return moved
	})
	if !moved {
		return fault.Unknown(fault.New(fault.Unavailable, "partition %d of %s is not yet served by %s", id, name, addr))
	}
	return nil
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
	d, err := askController(ctx, h, func(ctx context.Context, api *metaapi.MetastoreClient, cluster string) (*metaapi.Draining, error) {
		return api.Drain(ctx, cluster, node, cancel, nil)
	})
	if err != nil {
		return nil, err
	}
	return &brokerapi.Drain{
		Role: brokerapi.Role(d.Node.Role), ID: d.Node.ID, Address: d.Node.Address,
		Done: d.Done, Remaining: d.Remaining, RemainingBytes: d.RemainingBytes, Note: d.Note,
	}, nil
}

// ForgetNode passes a forgetting on to the controller.
func (h *Handler) ForgetNode(ctx context.Context, node string, confirm bool) (*brokerapi.Forgetting, error) {
	f, err := askController(ctx, h, func(ctx context.Context, api *metaapi.MetastoreClient, cluster string) (*metaapi.Forgetting, error) {
		return api.Forget(ctx, cluster, node, confirm, nil)
	})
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

func askController[T any](
	ctx context.Context, h *Handler, call func(context.Context, *metaapi.MetastoreClient, string) (*T, error),
) (*T, *fault.Error) {
	if !h.Mirror.InTouch() {
		return nil, errNoMetastore()
	}
	ctx, cancel := context.WithTimeout(ctx, commandTime)
	defer cancel()
	result, err := meta.Call(ctx, h.Metastore, func(api *metaapi.MetastoreClient, cluster string) (*T, error) { return call(ctx, api, cluster) })
	if err != nil {
		return nil, metastoreFault(err)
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
