package bench

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/testkit"
)

// steadyRate is the messages a second at which latency is measured.
const steadyRate = 5000

// randomBytes is far longer than anything that a system compresses together.
var randomBytes = sync.OnceValue(func() []byte {
	data := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// payloads are messages of one size: a scrambled serial number, and then noise.
type payloads int

// Multiplying by scatter spreads serials over all 64 bits, and gather undoes it.
const scatter, gather = 0x9e3779b97f4a7c15, 0xf1de83e19937733d

func (p payloads) body(serial int64) []byte {
	return randomBytes()[uint64(serial)*uint64(p)%uint64(len(randomBytes())-int(p)):][:p-8]
}

// append appends a message to a buffer.
func (p payloads) append(buffer []byte, serial int64) []byte {
	return append(binary.LittleEndian.AppendUint64(buffer, uint64(serial)*scatter), p.body(serial)...)
}

// serial returns a message's number, or -1 if it is not one of these.
func (p payloads) serial(payload []byte) int64 {
	if len(payload) != int(p) {
		return -1
	}
	serial := int64(binary.LittleEndian.Uint64(payload) * gather)
	if serial < 0 || !bytes.Equal(payload[8:], p.body(serial)) {
		return -1
	}
	return serial
}

// lasting ends a flood after a time. It seldom reads the clock, which would show.
func lasting(d time.Duration) func(int64) bool {
	end := time.Now().Add(d)
	return func(serial int64) bool { return serial%64 != 0 || time.Now().Before(end) }
}

func upTo(count int64) func(int64) bool { return func(serial int64) bool { return serial < count } }

// saturate floods a topic for a turn, and returns the count and the rate.
func saturate(t topic, p payloads) (int64, float64) {
	began := time.Now()
	count := t.flood(p, lasting(*turnFlag))
	return count, float64(count) / time.Since(began).Seconds()
}

// readBack requires a topic to hold messages 0 up to count, each once. It tells each
// to arrived, unless that is nil, and returns the rate at which they came.
func readBack(b *testing.B, t topic, p payloads, count int64, arrived func(serial int64)) float64 {
	b.Helper()
	return readWith(b, t.consume, p, count, arrived)
}

// readWith is readBack by any way of reading.
func readWith(b *testing.B, read func(context.Context, func([]byte)), p payloads, count int64, arrived func(serial int64)) (rate float64) {
	b.Helper()
	ctx, stop := context.WithTimeout(b.Context(), 5*testkit.Timeout)
	defer stop()
	seen := make([]atomic.Uint64, count/64+1)
	var got atomic.Int64
	began := time.Now()
	read(ctx, func(payload []byte) {
		serial := p.serial(payload)
		if serial < 0 || serial >= count || seen[serial/64].Or(1<<(serial%64))&(1<<(serial%64)) != 0 {
			b.Errorf("message %d of %d is altered, invented or repeated", serial, count)
			stop()
			return
		}
		if arrived != nil {
			arrived(serial)
		}
		if got.Add(1) == count {
			rate = float64(count) / time.Since(began).Seconds()
			stop()
		}
	})
	if got.Load() != count {
		b.Errorf("read %d of %d messages", got.Load(), count)
	}
	return rate
}

// A schedule is when each message of a steady load is due. Latency counts from then,
// so that a stall counts against every message that it delays.
type schedule struct {
	began time.Time
	count int64
}

func newSchedule(lead, length time.Duration) schedule {
	return schedule{time.Now().Add(lead), int64(length.Seconds() * steadyRate)}
}

func (s schedule) late(serial int64) time.Duration {
	return time.Since(s.began) - time.Duration(serial)*time.Second/steadyRate
}

// run sends the load in messages of 1 KiB, and returns how late each acknowledgement was.
func (s schedule) run(t topic) []time.Duration {
	acks := make([]time.Duration, s.count)
	var pending sync.WaitGroup
	for serial := range s.count {
		time.Sleep(-s.late(serial))
		pending.Add(1)
		t.send(kibibyte.append(nil, serial), func() {
			acks[serial] = s.late(serial)
			pending.Done()
		})
	}
	pending.Wait()
	return acks
}

// quantile is in milliseconds.
func quantile(times []time.Duration, q float64) float64 {
	slices.Sort(times)
	return milliseconds(times[int(q*float64(len(times)))])
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func timed(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}
