package rpc

import (
	"math/bits"
	"sync"
)

// Frames below this size are cheaper to allocate than to pool.
const pooledSize = 16 << 10

// A framePool recycles request frames, by powers of two.
type framePool [32]sync.Pool

func (p *framePool) get(size int) []byte {
	if size < pooledSize {
		return make([]byte, size)
	}
	class := bits.Len(uint(size - 1))
	if frame, ok := p[class].Get().(*[]byte); ok {
		return (*frame)[:size]
	}
	return make([]byte, size, 1<<class)
}

func (p *framePool) put(frame []byte) {
	if len(frame) >= pooledSize {
		p[bits.Len(uint(len(frame)-1))].Put(&frame)
	}
}
