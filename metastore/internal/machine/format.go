package machine

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

// decideInFormat decides a command as a node of the cluster's format would. During an upgrade
// such nodes apply the same entries, and all replicas must come to the same state.
func (d *decision) decideInFormat(c *metaapi.Command) refusal {
	format := d.state.Format()
	if format == node.Format || c.RaiseFormat != nil {
		return d.decide(c)
	}
	meta.Restrict(c, format)
	refusal := d.decide(c)
	d.changes = slices.DeleteFunc(d.changes, func(change *metaapi.Change) bool {
		meta.Restrict(change, format)
		return change.CountSetFieldsChange() == 0
	})
	return refusal
}

func (d *decision) raiseFormat(format int32) refusal {
	if format <= d.state.Format() {
		return nil
	}
	if older := d.state.NodesBelowFormat(format); len(older) > 0 {
		return invalid("the node at %s does not support format %d", older[0].Address, format)
	}
	cluster := *d.state.Cluster()
	cluster.Format = format
	d.change(metaapi.Change{Cluster: &cluster})
	return nil
}
