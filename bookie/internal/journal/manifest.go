package journal

import (
	"bytes"
	"encoding/json"
	"slices"
	"sync"

	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/versioned"
)

const manifestFile = "manifest"

var manifestFormat = versioned.Format{Name: "manifest", Magic: [4]byte{'Q', 'M', 'A', 'N'}, Version: 2}

// The manifest is what the segments cannot say for themselves. It is sealed JSON.
type manifest struct {
	history
	// A segment is listed before anything is written to it, and until it is freed.
	Segments []listing `json:"segments"`
}

type history struct {
	Run int64 `json:"run"`
	// Doubted is the last run from which confirmed entries may be gone without trace.
	Doubted int64 `json:"doubted"`
	// Rebooted is the last run from which buffered entries may be.
	Rebooted int64 `json:"rebooted,omitempty"`
	// Boot is the machine's while a run may have unsynced entries, and nil otherwise.
	Boot *string `json:"boot,omitempty"`
	// Crashed says that the last run did not end by Close, until the next begins.
	Crashed bool `json:"crashed,omitempty"`
	// Unclean is the last run that did not end by Close, or that the metastore never recorded.
	Unclean int64 `json:"unclean,omitempty"`
	// Last is the highest number that a segment has had.
	Last int64 `json:"last"`
	// Era is the highest that the bookie has seen.
	Era int64 `json:"era"`
}

type listing struct {
	label
	// Size is that of the file, as allocated or as it has since grown or been cut.
	Size int64 `json:"size"`
	// End is where a sealed segment's groups end. It is zero until then.
	End int64 `json:"end,omitempty"`
}

func (l listing) sealed() bool { return l.End > 0 }

// A savedFile is the manifest or the checkpoint.
type savedFile struct {
	name string
	// mu guards the file and contents, which is what was last saved there.
	mu       sync.Mutex
	contents []byte
}

// save gives a file new contents. The caller holds the file's lock.
func (j *Journal) save(f *savedFile, contents []byte) error {
	if bytes.Equal(contents, f.contents) {
		return nil
	}
	if err := j.replace(j.path(f.name), contents); err != nil {
		// Before the lock is released, so that nobody else tries again.
		j.tolerate(err)
		return err
	}
	j.savedSize.Add(int64(len(contents) - len(f.contents)))
	f.contents = contents
	return nil
}

// saveManifest makes the history and the list of segments durable as they now are.
func (j *Journal) saveManifest() error {
	j.manifest.mu.Lock()
	defer j.manifest.mu.Unlock()
	j.mu.Lock()
	m, err := manifest{history: j.history}, j.failure
	for _, s := range j.segments {
		m.Segments = append(m.Segments, s.listing)
	}
	j.mu.Unlock()
	if err != nil {
		return err
	}
	data, err := json.Marshal(m)
	if err == nil {
		err = j.save(&j.manifest, manifestFormat.Wrap(data))
	}
	if err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.savedEra = m.Era
	return nil
}

// unlist takes segments out of the list. The caller holds the lock.
func (j *Journal) unlist(gone func(*segment) bool) {
	j.segments = slices.DeleteFunc(slices.Clone(j.segments), gone)
}

// BeginRun durably takes a run above the disk's own and the one that the
// metastore has recorded. A disk that is behind the metastore has been put back
// to an earlier state, and cannot vouch for any run up to that one.
func (j *Journal) BeginRun(recorded int64) (int64, error) {
	j.mu.Lock()
	was := j.history.Run
	if was < recorded {
		j.history.Doubted = recorded
	}
	if j.history.Crashed {
		j.history.Unclean = was
	}
	run := max(was, recorded) + 1
	if j.history.Doubted == run-1 {
		j.distrustAll() //mutant:lost-tombstone
	}
	j.history.Run, j.history.Boot, j.history.Crashed = run, new(j.FS.BootID()), false
	j.mu.Unlock()
	if was < recorded {
		j.Logger.Warn("the disk is older than the metastore knows it to be; unsure of all earlier runs", "run", was, "recorded", recorded)
	}
	return run, j.saveManifest()
}

// endRun records that nothing is left unsynced, unless the journal has failed.
func (j *Journal) endRun() {
	j.mu.Lock()
	j.history.Boot = nil
	j.mu.Unlock()
	_ = j.saveManifest() // If it fails, the next run is merely less sure.
}

// AbandonRun is for a run that ends before the metastore has recorded it. A copy of
// this directory may have been given the same number, so its end proves nothing.
func (j *Journal) AbandonRun() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.history.Unclean = j.history.Run
}

// CrashedSince reports whether a run, or a later one, has ended uncleanly.
func (j *Journal) CrashedSince(run int64) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return run <= j.history.Unclean
}

// DoubtBuffered is for a last run that had trouble with its disk. After a failed
// sync the cache may let go of buffered entries, though the machine has kept running.
// Call it before BeginRun.
func (j *Journal) DoubtBuffered() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.history.Crashed {
		j.history.Rebooted = j.history.Run
	}
}

// KeptBuffered reports whether the buffered entries of a run are as sure to be
// here as its synced ones.
func (j *Journal) KeptBuffered(run int64) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return run > j.history.Rebooted //mutant:reboot
}

// SureSince returns the run before which entries may have been lost without trace,
// or 0 if none ever were.
func (j *Journal) SureSince() int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.history.Doubted == 0 {
		return 0
	}
	return j.history.Doubted + 1
}

// EnterEra refuses all later appends to the ledgers of earlier eras. It does so
// even if it fails to make that durable, and the next call then tries again.
func (j *Journal) EnterEra(era int64) error {
	j.mu.Lock()
	j.history.Era = max(j.history.Era, era)
	saved := j.savedEra == j.history.Era
	j.mu.Unlock()
	if saved {
		return nil
	}
	return j.saveManifest()
}

// Era returns the highest that the journal has been told of, or has a record from.
func (j *Journal) Era() int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.history.Era
}

// witness takes note of the era of an id or a stamp. The caller holds the lock.
func (j *Journal) witness(number int64) { j.history.Era = max(j.history.Era, meta.Era(number)) }

// outdated reports whether a ledger is of an earlier era. The caller holds the lock.
func (j *Journal) outdated(ledger int64) bool { return meta.Era(ledger) < j.history.Era }
