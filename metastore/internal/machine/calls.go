package machine

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// keptReceipts is how many calls are remembered. Every replica must use the same number, so to change it takes a new
// format.
const keptReceipts = 8192

// call decides the command of a client's call at most once, and never lets it undo a later call.
func (d *decision) call(c *metaapi.Call) refusal {
	if first := d.state.Receipt(c); first != nil { //mutant:call-guard
		d.result = first.Value
		return first.Refusal
	}
	if c.Index < d.state.ReceiptFloor() {
		return meta.ForgottenCall()
	}
	receipt := &metaapi.Receipt{
		Index: d.state.ChangeIndex() + 1, Floor: d.state.ReceiptFloor(), ID: c.ID, Subject: c.Subject,
	}
	if kept := d.state.Receipts(); len(kept) >= keptReceipts {
		receipt.Floor = kept[0].Index
	}
	if c.Command != nil {
		d.refusal = d.decide(c.Command)
	}
	switch {
	case d.refusal != nil && d.refusal.Code == metaapi.Code_STALE_EPOCH:
		// The broker read metadata that has moved on, and the next try gets a new command.
		return d.refusal
	case d.refusal != nil:
		// The caller is told that nothing has changed, so a try that is still on its way must fail too.
		d.changes, d.result = nil, 0
	case len(d.changes) > 0 && d.state.ChangedSince(c.Index, c.Subject): //mutant:overtaken
		return refuse(metaapi.Code_CALL_OVERTAKEN, "%s has been changed by another call since this one began", c.Subject)
	case c.Command != nil:
		receipt.Topic, receipt.Node = d.topicAfter(c.Command), d.nodeBefore(c.Command)
	}
	receipt.Value, receipt.Refusal = d.result, d.refusal
	d.change(metaapi.Change{Receipt: receipt})
	return nil
}

// topicAfter returns the topic that an accepted command has made or changed, if its caller is told of one.
func (d *decision) topicAfter(c *metaapi.Command) *metaapi.Topic {
	var id int64
	switch {
	case c.CreateTopic != nil:
		id = d.result
	case c.AlterTopic != nil:
		id = c.AlterTopic.Topic
	case c.Resize != nil:
		id = c.Resize.Topic
	}
	for _, change := range slices.Backward(d.changes) {
		if change.Topic != nil && change.Topic.ID == id {
			return change.Topic
		}
	}
	return d.state.Topic(id)
}

// nodeBefore returns the node that an operator's command is about, if it is about one.
func (d *decision) nodeBefore(c *metaapi.Command) *metaapi.Node {
	switch {
	case c.Drain != nil:
		return d.state.Node(c.Drain.Node)
	case c.Forget != nil:
		return cmp.Or(d.state.Node(c.Forget.Node), &metaapi.Node{ID: c.Forget.Node})
	}
	return nil
}
