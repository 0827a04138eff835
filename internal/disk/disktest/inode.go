package disktest

import (
	"bytes"
	"maps"
	"slices"
)

const (
	// SectorSize is the most that is written whole or not at all.
	SectorSize = 512
	pageSize   = 8 * SectorSize
)

// A page is never modified once it is in a file, so versions share them. A nil page is zeros, so space that is only
// allocated costs no memory.
type page [pageSize]byte

var zeroPage page

func (p *page) clone() *page {
	clone := new(page)
	if p != nil {
		*clone = *p
	}
	return clone
}

// An image is a file's contents. It is zero from its size on.
type image struct {
	size  int64
	pages map[int64]*page
}

// resize returns the pages that it has changed.
func (m *image) resize(size int64) (changed []int64) {
	if size < m.size {
		for n, p := range m.pages {
			keep := size - n*pageSize
			if keep >= pageSize {
				continue
			}
			changed = append(changed, n)
			delete(m.pages, n)
			if keep > 0 {
				m.pages[n] = p.clone()
				clear(m.pages[n][keep:])
			}
		}
	}
	m.size = size
	return changed
}

// An inode is a file as it is in the cache, and as it is on the medium.
type inode struct {
	image
	stored image
	// Any version of a page or of the size since the last sync may be the one that has reached the medium.
	versions map[int64][]*page
	sizes    []int64
}

func newInode() *inode {
	return &inode{
		image:    image{pages: make(map[int64]*page)},
		stored:   image{pages: make(map[int64]*page)},
		versions: make(map[int64][]*page),
	}
}

func (f *inode) read(data []byte, at int64) int {
	data = data[:max(0, min(int64(len(data)), f.size-at))]
	for rest := data; len(rest) > 0; {
		part := rest[:min(int64(len(rest)), pageSize-at%pageSize)]
		if p := f.pages[at/pageSize]; p != nil {
			copy(part, p[at%pageSize:])
		} else {
			clear(part)
		}
		rest, at = rest[len(part):], at+int64(len(part))
	}
	return len(data)
}

func (f *inode) write(data []byte, at int64) {
	if end := at + int64(len(data)); end > f.size {
		f.truncate(end)
	}
	for len(data) > 0 {
		n := at / pageSize
		part := data[:min(int64(len(data)), pageSize-at%pageSize)]
		// A bookie fills each new segment with zeros, which leave a nil page as it is.
		p := f.pages[n]
		if p != nil || !bytes.Equal(part, zeroPage[:len(part)]) {
			p = p.clone()
			copy(p[at%pageSize:], part)
		}
		f.pages[n], f.versions[n] = p, append(f.versions[n], p)
		data, at = data[len(part):], at+int64(len(part))
	}
}

func (f *inode) truncate(size int64) {
	for _, n := range f.resize(size) {
		f.versions[n] = append(f.versions[n], f.pages[n])
	}
	f.sizes = append(f.sizes, size)
}

func (f *inode) sync() {
	for n := range f.versions {
		f.stored.pages[n] = f.pages[n]
	}
	f.stored.size = f.size
	f.sizes = nil
	clear(f.versions)
}

// tear stores some version of each unsynced sector, and forgets the others.
func (f *inode) tear(survival survival) {
	for _, n := range slices.Sorted(maps.Keys(f.versions)) {
		torn, versions := f.stored.pages[n].clone(), f.versions[n]
		for at := 0; at < pageSize; at += SectorSize {
			if picked := survival.pick(len(versions)); picked > 0 {
				copy(torn[at:at+SectorSize], versions[picked-1].clone()[at:])
			}
		}
		f.stored.pages[n] = torn
	}
	clear(f.versions)
}

// evict drops the pages that await no sync, and with them whatever a failed sync did not write.
func (f *inode) evict() {
	for n := range f.pages {
		if len(f.versions[n]) == 0 {
			f.pages[n] = f.stored.pages[n]
		}
	}
	// The stored pages may have bytes past the size. Shrinking by a byte discards them.
	f.size++
	f.resize(f.size - 1)
}

func (f *inode) losePower(survival survival) {
	f.tear(survival)
	size := f.stored.size
	if picked := survival.pick(len(f.sizes)); picked > 0 {
		size = f.sizes[picked-1]
	}
	// Pages may have been stored past the size that survived. Shrinking by a byte discards them.
	f.stored.size = size + 1
	f.stored.resize(size)
	f.image = image{size, maps.Clone(f.stored.pages)}
	f.sizes = nil
}
