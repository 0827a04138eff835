package disktest

import (
	"maps"
	"math/rand/v2"
)

// Clone returns a new disk that holds, durably, what this one's processes see at this
// instant, as a snapshot of a frozen file system does. It has the same capacity and no fault.
// Its BootID is that of a machine which has restarted since.
func (d *Disk) Clone() *Disk {
	d.mu.Lock()
	defer d.mu.Unlock()
	clone := New(0)
	clone.rand = rand.New(rand.NewPCG(d.rand.Uint64(), 0))
	clone.capacity, clone.boots, clone.dirs = d.capacity, d.boots+1, maps.Clone(d.dirs)
	for path, file := range d.names {
		copied := newInode()
		copied.image = image{file.size, maps.Clone(file.pages)}
		copied.stored = image{file.size, maps.Clone(file.pages)}
		clone.names[path], clone.durable[path] = copied, copied
	}
	return clone
}
