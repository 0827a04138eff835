package journal

import (
	"bytes"
	"errors"
	"log/slog"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

func TestMain(m *testing.M) {
	// The crash tests replay a workload thousands of times with a tiny live heap, so the collector would hardly stop.
	debug.SetGCPercent(500)
	goleak.VerifyTestMain(m)
}

const (
	testDir           = "/data"
	testSegmentSize   = 8 << 10
	testEraseInterval = 5 * time.Minute
	firstEraseDelay   = testEraseInterval / firstEraseDivisor
)

func options(fsys disk.FS, dir string, segmentSize int64) Options {
	return Options{
		FS:            fsys,
		Dir:           dir,
		SegmentSize:   segmentSize,
		EraseInterval: testEraseInterval,
		Logger:        slog.New(slog.DiscardHandler),
		OnSync:        func(int64, time.Duration) {},
	}
}

// A fixture is a journal on a test disk, and the run that a metastore would know.
type fixture struct {
	*Journal
	t           testing.TB
	disk        *disktest.Disk
	segmentSize int64
	maxDisk     int64
	run         int64
}

func newStoppedFixture(tb testing.TB, seed uint64) *fixture {
	tb.Helper()
	r := &fixture{t: tb, disk: disktest.New(seed), segmentSize: testSegmentSize}
	r.must(r.disk.Mount().MkdirAll(testDir))
	tb.Cleanup(r.kill)
	return r
}

func newFixture(tb testing.TB) *fixture {
	tb.Helper()
	r := newStoppedFixture(tb, 1)
	r.start()
	return r
}

func (r *fixture) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *fixture) tryStart() (err error) {
	opts := options(r.disk.Mount(), testDir, r.segmentSize)
	opts.MaxDisk = r.maxDisk
	if r.Journal, err = Open(opts); err != nil {
		return err
	}
	run, err := r.Runs.Begin(r.run)
	if err == nil {
		r.run = run
	}
	return err
}

func (r *fixture) start() {
	r.t.Helper()
	r.must(r.tryStart())
}

func (r *fixture) stop() {
	if r.Journal != nil {
		r.Close()
	}
}

func (r *fixture) kill() { r.disk.Kill(); r.stop() }

func (r *fixture) cutPower() { r.disk.CutPower(); r.stop() }

var payloadCache sync.Map

// payload gives each entry bytes of its own, often more than a sector's. Callers must not change them.
func payload(ledger, entry int64) []byte {
	key := [2]int64{ledger, entry}
	if data, ok := payloadCache.Load(key); ok {
		return data.([]byte)
	}
	random := rand.NewChaCha8([32]byte(be.AppendUint64(be.AppendUint64(make([]byte, 16), uint64(ledger)), uint64(entry))))
	data := make([]byte, 20+random.Uint64()%700)
	_, _ = random.Read(data)
	payloadCache.Store(key, data)
	return data
}

func payloads(ledger, first, limit int64) (all [][]byte) {
	for entry := first; entry < limit; entry++ {
		all = append(all, payload(ledger, entry))
	}
	return all
}

func entries(ledger, first, limit int64) (all []Entry) {
	for entry := first; entry < limit; entry++ {
		all = append(all, Entry{Ledger: ledger, ID: entry, Data: payload(ledger, entry)})
	}
	return all
}

// tryAppend commits entries as one group, and returns the first refusal if any.
func (r *fixture) tryAppend(batch ...Entry) error {
	completion, refusals, err := r.Append(r.t.Context(), batch)
	if err == nil {
		err = completion.Wait(r.t.Context())
	}
	if err == nil && len(refusals) > 0 {
		err = refusals[0].Err
	}
	return err
}

// fill appends entries, each in a group of its own.
func (r *fixture) fill(ledger, first, limit int64) {
	r.t.Helper()
	for _, e := range entries(ledger, first, limit) {
		r.must(r.tryAppend(e))
	}
}

// tryCopy does what a bookie's copy call does, from a source that has everything.
func (r *fixture) tryCopy(ledger, stamp, length int64) error {
	c := r.NewCopy(ledger, stamp, false)
	err := c.Begin(r.t.Context())
	for err == nil {
		first, limit := r.Missing(ledger, 0, length)
		if first == limit {
			break
		}
		err = c.Store(r.t.Context(), first, payloads(ledger, first, min(limit, first+4)))
	}
	return err
}

func (r *fixture) delete(ledger, stamp int64) {
	r.t.Helper()
	r.must(r.Delete(r.t.Context(), []Tombstone{{ledger, stamp}}))
}

func (r *fixture) wantErr(err, want error) {
	r.t.Helper()
	if !errors.Is(err, want) {
		r.t.Fatalf("got error %v, want %v", err, want)
	}
}

func (r *fixture) wantLength(ledger, run, want int64, wantSure bool) {
	r.t.Helper()
	if length, sure := r.Length(ledger, run); length != want || sure != wantSure {
		r.t.Fatalf("ledger %d has length %d, sure %t; want %d, %t", ledger, length, sure, want, wantSure)
	}
}

func (r *fixture) wantEntries(ledger, first, limit int64) {
	r.t.Helper()
	for first < limit {
		got, err := r.Read(ledger, first, limit, 1<<20)
		r.must(err)
		if !slices.EqualFunc(got, payloads(ledger, first, min(limit, first+int64(len(got)))), bytes.Equal) {
			r.t.Fatalf("ledger %d has the wrong data from entry %d", ledger, first)
		}
		first += int64(len(got))
	}
}

func (r *fixture) readErr(ledger, entry int64) error {
	_, err := r.Read(ledger, entry, entry+1, 0)
	return err
}

func (r *fixture) files(suffix string) (paths []string) {
	r.t.Helper()
	names, err := r.disk.Mount().List(testDir)
	r.must(err)
	for _, name := range names {
		if strings.HasSuffix(name, suffix) {
			paths = append(paths, testDir+"/"+name)
		}
	}
	return paths
}

func (r *fixture) contents(path string) []byte {
	r.t.Helper()
	data, err := disk.ReadFile(r.disk.Mount(), path)
	r.must(err)
	return data
}

// locate returns where the newest record of an entry has its data.
func (r *fixture) locate(ledger, entry int64) (path string, at int64) {
	r.t.Helper()
	for _, path := range slices.Backward(r.files(segmentSuffix)) {
		segment := r.contents(path)
		l, _ := parseSegmentHeader(segment[:segmentHeaderSize])
		for {
			i := bytes.LastIndex(segment, payload(ledger, entry))
			if i < 0 {
				break
			}
			// A file that has been reused also has stale records.
			if _, ok := parseRecord(segment[i-recordHeaderSize:], l.salt(), int64(i-recordHeaderSize)); ok {
				return path, int64(i)
			}
			segment = segment[:i]
		}
	}
	r.t.Fatalf("entry %d of ledger %d is in no segment", entry, ledger)
	return "", 0
}

// flipBit inverts a bit at some distance from the start of an entry's data.
func (r *fixture) flipBit(ledger, entry, distance int64) {
	r.t.Helper()
	path, at := r.locate(ledger, entry)
	r.must(r.disk.FlipBit(path, 8*(at+distance)))
}

// failReads has the disk fail to read those of its files whose paths end so.
func (r *fixture) failReads(suffix string) {
	r.disk.Inject(func(op disktest.Op) error {
		if op.Kind == disktest.Read && strings.HasSuffix(op.Path, suffix) {
			return syscall.EIO
		}
		return nil
	})
}

// awaitSpace lets compaction finish, and whatever waits for space try again.
func awaitSpace() {
	time.Sleep(5 * spaceInterval)
	synctest.Wait()
}

// interleave spreads a ledger that is to stay thinly among one that is to go.
func (r *fixture) interleave(stays, goes, length int64) {
	r.t.Helper()
	for entry := range length {
		r.must(r.tryAppend(append(entries(stays, entry, entry+1), entries(goes, 5*entry, 5*entry+5)...)...))
	}
}

// Where a bit lies, from the data of a group's first entry.
const (
	inData         = 3
	inRecordHeader = -20
	inGroupHeader  = -recordHeaderSize - 10
)

// bubble runs a test in which synctest.Wait lets the journal's background work finish.
func bubble(t *testing.T, test func(*fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(newFixture(t)) })
}

// idle lets the journal write a sync marker after its last group.
func idle() {
	time.Sleep(2 * idleTime)
	synctest.Wait()
}

// An interrupter runs a function once, before the next segment is opened.
type interrupter struct {
	disk.FS
	next *atomic.Pointer[func()]
}

func (i interrupter) Open(path string) (disk.File, error) {
	if strings.HasSuffix(path, segmentSuffix) {
		if interrupt := i.next.Swap(nil); interrupt != nil {
			(*interrupt)()
		}
	}
	return i.FS.Open(path)
}

func (r *fixture) scrub() { newScrubber(r.Journal, time.Hour).pass(r.t.Context()) }

func (r *fixture) wantDamaged(want ...int64) {
	r.t.Helper()
	if got := slices.Sorted(slices.Values(r.Damage.Next(100))); !slices.Equal(got, want) {
		r.t.Fatalf("reports damage in %v, want %v", got, want)
	}
}
