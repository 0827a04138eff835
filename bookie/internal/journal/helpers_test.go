package journal

import (
	"bytes"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	testDir         = "/data"
	testSegmentSize = 8 << 10
)

func options(fsys disk.FS, dir string, segmentSize int64) Options {
	return Options{
		FS:          fsys,
		Dir:         dir,
		SegmentSize: segmentSize,
		Logger:      slog.New(slog.DiscardHandler),
		Synced:      func(int64, time.Duration) {},
	}
}

// A rig is a journal on a test disk, and the run that a metastore would know.
type rig struct {
	*Journal
	t           testing.TB
	disk        *disktest.Disk
	segmentSize int64
	maxDisk     int64
	run         int64
}

func newStoppedRig(tb testing.TB, seed uint64) *rig {
	tb.Helper()
	r := &rig{t: tb, disk: disktest.New(seed), segmentSize: testSegmentSize}
	r.must(r.disk.Mount().MkdirAll(testDir))
	tb.Cleanup(r.kill)
	return r
}

func newRig(tb testing.TB) *rig {
	tb.Helper()
	r := newStoppedRig(tb, 1)
	r.start()
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) tryStart() (err error) {
	opts := options(r.disk.Mount(), testDir, r.segmentSize)
	opts.MaxDisk = r.maxDisk
	if r.Journal, err = Open(opts); err != nil {
		return err
	}
	run, err := r.BeginRun(r.run)
	if err == nil {
		r.run = run
	}
	return err
}

func (r *rig) start() {
	r.t.Helper()
	r.must(r.tryStart())
}

func (r *rig) stop() {
	if r.Journal != nil {
		r.Close()
	}
}

func (r *rig) kill()     { r.disk.Kill(); r.stop() }
func (r *rig) cutPower() { r.disk.CutPower(); r.stop() }

// payload gives each entry bytes of its own, often more than a sector's.
func payload(ledger, entry int64) []byte {
	random := rand.NewChaCha8([32]byte(be.AppendUint64(be.AppendUint64(make([]byte, 16), uint64(ledger)), uint64(entry))))
	data := make([]byte, 20+random.Uint64()%700)
	_, _ = random.Read(data)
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
func (r *rig) tryAppend(batch ...Entry) error {
	commit, refusals, err := r.Append(r.t.Context(), batch)
	if err == nil {
		err = commit.Wait(r.t.Context())
	}
	if err == nil && len(refusals) > 0 {
		err = refusals[0].Err
	}
	return err
}

// fill appends entries, each in a group of its own.
func (r *rig) fill(ledger, first, limit int64) {
	r.t.Helper()
	for _, e := range entries(ledger, first, limit) {
		r.must(r.tryAppend(e))
	}
}

// tryCopy does what a bookie's copy call does, from a source that has everything.
func (r *rig) tryCopy(ledger, stamp, length int64) error {
	c := Copy{Ledger: ledger, Stamp: stamp}
	err := r.Adopt(r.t.Context(), c)
	for err == nil {
		first, limit := r.Lacks(ledger, 0, length)
		if first == limit {
			break
		}
		err = r.Store(r.t.Context(), c, first, payloads(ledger, first, min(limit, first+4)))
	}
	return err
}

func (r *rig) bury(ledger, stamp int64) {
	r.t.Helper()
	r.must(r.Bury(r.t.Context(), []Tombstone{{ledger, stamp}}))
}

func (r *rig) wantErr(err, want error) {
	r.t.Helper()
	if !errors.Is(err, want) {
		r.t.Fatalf("got error %v, want %v", err, want)
	}
}

func (r *rig) wantLength(ledger, run, want int64, wantSure bool) {
	r.t.Helper()
	if length, sure := r.Length(ledger, run); length != want || sure != wantSure {
		r.t.Fatalf("ledger %d has length %d, sure %t; want %d, %t", ledger, length, sure, want, wantSure)
	}
}

func (r *rig) wantEntries(ledger, first, limit int64) {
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

func (r *rig) readErr(ledger, entry int64) error {
	_, err := r.Read(ledger, entry, entry+1, 0)
	return err
}

func (r *rig) files(suffix string) (paths []string) {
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

func (r *rig) contents(path string) []byte {
	r.t.Helper()
	data, err := disk.ReadFile(r.disk.Mount(), path)
	r.must(err)
	return data
}

// place returns where the newest record of an entry has its data.
func (r *rig) place(ledger, entry int64) (path string, at int64) {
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

// flip inverts a bit at some distance from the start of an entry's data.
func (r *rig) flip(ledger, entry, distance int64) {
	r.t.Helper()
	path, at := r.place(ledger, entry)
	r.must(r.disk.FlipBit(path, 8*(at+distance)))
}
