package metastore

import (
	"encoding/json"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/versioned"
	"github.com/quire-mq/quire/metastore/internal/control"
)

const (
	// clockSaveInterval is how often the time is saved, and so the most that a restart adds to the next jump.
	clockSaveInterval = 10 * time.Minute
	// smallestJump is the least by which a clock counts as wrong.
	smallestJump = control.ClockTolerance
	// maxJumps bounds the jumps that are kept apart.
	maxJumps = 32
)

var clockFormat = versioned.Format{Name: "clock log", Magic: [4]byte{'Q', 'C', 'L', 'K'}, Version: 2}

// A clockLog records when the wall clock has gone forward by more than this node has seen pass, across restarts too.
// A cluster on one machine cannot tell a week's downtime from a clock that is a week ahead, so it lets neither make
// messages older. Only the goroutine that sends heartbeats uses it.
type clockLog struct {
	env  node.Env
	path string

	record clockRecord
	// readAt and savedAt are when, by the monotonic clock, the record was last brought up to date and last saved.
	readAt, savedAt time.Time
}

type clockRecord struct {
	// Millis is the wall clock's latest reading.
	Millis int64 `json:"millis"`
	// Jumps is in order. Its elements are never modified, since heartbeats share them.
	Jumps []*metaapi.ClockJump `json:"jumps,omitempty"`
}

// openClockLog begins a new log in place of one that is missing or damaged.
func openClockLog(env node.Env, dir string) (*clockLog, error) {
	l := &clockLog{env: env, path: filepath.Join(dir, "clock"), readAt: time.Now()}
	data, err := disk.ReadFile(env.FS, l.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	data, err = clockFormat.Unwrap(data)
	if err != nil || json.Unmarshal(data, &l.record) != nil {
		l.record = clockRecord{Millis: env.ReadClock().WallMillis}
	}
	return l, nil
}

// read returns the wall clock's reading, with its jumps.
func (l *clockLog) read() *metaapi.ClockReading {
	reading, now := l.env.ReadClock(), time.Now()
	size := reading.WallMillis - l.record.Millis - now.Sub(l.readAt).Milliseconds()
	l.record.Millis, l.readAt = reading.WallMillis, now
	if max(size, -size) >= smallestJump.Milliseconds() {
		l.record.Jumps, l.savedAt = withJump(l.record.Jumps, reading.WallMillis, size), time.Time{}
	}
	reading.Jumps = l.record.Jumps
	return reading
}

// withJump returns the jumps that stand once the clock has moved by size, to a reading.
func withJump(jumps []*metaapi.ClockJump, reading, size int64) []*metaapi.ClockJump {
	jumps = slices.Clone(jumps)
	// A clock that goes back undoes the jumps that had taken it past the new reading, or some of them.
	for len(jumps) > 0 && size < 0 && jumps[len(jumps)-1].ToMillis > reading {
		size += jumps[len(jumps)-1].SizeMillis
		jumps = jumps[:len(jumps)-1]
	}
	if size >= smallestJump.Milliseconds() {
		jumps = append(jumps, &metaapi.ClockJump{ToMillis: reading, SizeMillis: size})
	}
	if len(jumps) > maxJumps {
		// To count a jump as later than it was can only keep messages longer.
		jumps[1] = &metaapi.ClockJump{ToMillis: jumps[1].ToMillis, SizeMillis: jumps[0].SizeMillis + jumps[1].SizeMillis}
		jumps = jumps[1:]
	}
	return jumps
}

// save makes the log durable, if that is due. If it fails, the next start finds a larger jump, which is safe.
func (l *clockLog) save() error {
	if time.Since(l.savedAt) < clockSaveInterval {
		return nil
	}
	l.savedAt = time.Now()
	data, err := json.Marshal(l.record)
	if err != nil {
		return err
	}
	return disk.Replace(l.env.FS, l.path, clockFormat.Wrap(data))
}
