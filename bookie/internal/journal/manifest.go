package journal

// This file has the manifest, which records the journal's runs and lists its segments.

import (
	"bytes"
	"encoding/json"
	"sync"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/versioned"
)

const manifestFile = "manifest"

var manifestFormat = versioned.Format{Name: "manifest", Magic: [4]byte{'Q', 'M', 'A', 'N'}, Version: 2}

// The manifest holds what cannot be learnt from the segments themselves. Its payload is JSON.
type manifest struct {
	History
	// A segment is listed before anything is written to it, and stays listed until it is freed.
	Segments []segmentInfo `json:"segments"`
}

type segmentInfo struct {
	segmentID
	// Size is the file's size, as it was allocated or as it has since grown or been truncated.
	Size int64 `json:"size"`
	// End is the offset at which a sealed segment's groups end. It is zero until the segment is sealed.
	End int64 `json:"end,omitempty"`
	// Unerased counts the records of entries that have not been erased, so there is something to erase unless as many
	// are live. It is zero if that is not known, as in a manifest of format 1.
	Unerased int64 `json:"unerased,omitempty"`
}

func (i segmentInfo) sealed() bool { return i.End > 0 }

// History is what the journal remembers of its runs, which decides whether it can be sure that it has lost nothing.
type History struct {
	Run int64 `json:"run"`
	// UnsureThrough is the last run whose confirmed entries may have been lost without trace.
	UnsureThrough int64 `json:"doubted"`
	// BufferedUnsureThrough is the same for buffered entries.
	BufferedUnsureThrough int64 `json:"rebooted,omitempty"`
	// BootID is the machine's boot id while a run may have unsynced entries, and nil otherwise.
	BootID *string `json:"boot,omitempty"`
	// Crashed is true, until the next run begins, if the last run did not end with Close.
	Crashed bool `json:"crashed,omitempty"`
	// LastUnclean is the last run that did not end with Close, or that the metastore never recorded.
	LastUnclean int64 `json:"unclean,omitempty"`
	// LastSegment is the highest number that a segment has had.
	LastSegment int64 `json:"last"`
	// Era is the highest era that the journal has been told of, or has a record from.
	Era int64 `json:"era"`
}

// History returns a snapshot of the journal's history. It does no I/O.
func (j *Journal) History() History {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.history
}

// CrashedSince reports whether the given run, or a later one, ended uncleanly.
func (h History) CrashedSince(run int64) bool { return run <= h.LastUnclean }

// KeptBuffered reports whether the journal is as sure of a run's buffered entries as of its synced ones.
func (h History) KeptBuffered(run int64) bool {
	return run > h.BufferedUnsureThrough //mutant:reboot
}

// SureSince returns the run before which entries may have been lost without trace, or 0 if none ever were.
func (h History) SureSince() int64 {
	if h.UnsureThrough == 0 {
		return 0
	}
	return h.UnsureThrough + 1
}

// observeEra raises the era to that of a ledger's id or a stamp.
func (h *History) observeEra(number int64) { h.Era = max(h.Era, meta.Era(number)) }

func (h *History) fromEarlierEra(ledger int64) bool { return meta.Era(ledger) < h.Era }

// Runs changes the journal's History, under the journal's lock, and saves it.
type Runs struct {
	*state
	files  *stateFiles
	damage *DamageReports
}

// Begin durably takes a run above both the disk's last and the one that the metastore has recorded. A disk that is
// behind the metastore has been rolled back, and cannot be sure of any run up to the recorded one.
func (r *Runs) Begin(recorded int64) (int64, error) {
	r.mu.Lock()
	h := &r.history
	previous := h.Run
	if previous < recorded {
		h.UnsureThrough = recorded
	}
	if h.Crashed {
		h.LastUnclean = previous
	}
	run := max(previous, recorded) + 1
	if h.UnsureThrough == run-1 {
		r.damage.reportAll() //mutant:lost-tombstone
	}
	h.Run = run
	h.BootID = new(r.dir.fs.BootID())
	h.Crashed = false
	r.mu.Unlock()
	if previous < recorded {
		r.logger.Warn("the disk is older than the metastore knows it to be; unsure of all earlier runs",
			"run", previous, "recorded", recorded)
	}
	return run, r.files.saveManifest()
}

// end records that nothing is left unsynced, unless the journal has failed.
func (r *Runs) end() {
	r.mu.Lock()
	r.history.BootID = nil
	r.mu.Unlock()
	_ = r.files.saveManifest() // If this fails, the next run is merely less sure.
}

// Abandon counts the current run as unclean, because the metastore has yet to record it or has rejected it. Another
// process may have stored more under the same number, so a clean end proves nothing.
func (r *Runs) Abandon() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.LastUnclean = r.history.Run
}

// NoteDiskTrouble is called before Begin if the last run had trouble with its disk. If that run crashed, the journal is
// unsure of its buffered entries: after a failed sync the cache may drop them, though the machine has kept running.
func (r *Runs) NoteDiskTrouble() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.history.Crashed {
		r.history.BufferedUnsureThrough = r.history.Run
	}
}

// NoteRollback is called if the disk is found to lack what it once stored. From then on the journal is unsure of every
// run before this one, even if it fails to save that.
func (r *Runs) NoteRollback() error {
	r.mu.Lock()
	r.history.UnsureThrough = r.history.Run - 1
	r.damage.reportAll()
	r.mu.Unlock()
	return r.files.saveManifest()
}

// EnterEra makes the journal refuse all later appends to the ledgers of earlier eras. That holds even if it fails to
// save the era, and the next call then tries again.
func (r *Runs) EnterEra(era int64) error {
	r.mu.Lock()
	r.history.Era = max(r.history.Era, era)
	saved := r.files.savedEra == r.history.Era
	r.mu.Unlock()
	if saved {
		return nil
	}
	return r.files.saveManifest()
}

// stateFiles saves the manifest and the checkpoint. Each file has a lock of its own, which is held during its I/O.
type stateFiles struct {
	*state
	space                *space
	manifest, checkpoint stateFile
	// savedEra is the era in the saved manifest. The journal's lock guards it.
	savedEra int64
}

type stateFile struct {
	name string
	// mu guards the file and contents, which is what was last saved there.
	mu       sync.Mutex
	contents []byte
}

// saveManifest makes the history and the list of segments durable as they now are.
func (sf *stateFiles) saveManifest() error {
	sf.manifest.mu.Lock()
	defer sf.manifest.mu.Unlock()
	sf.mu.Lock()
	m := manifest{History: sf.history}
	for _, s := range sf.segments {
		m.Segments = append(m.Segments, s.segmentInfo)
	}
	failure := sf.failure
	sf.mu.Unlock()
	if failure != nil {
		return failure
	}
	data, err := json.Marshal(m)
	if err == nil {
		err = sf.save(&sf.manifest, manifestFormat.Wrap(data))
	}
	if err != nil {
		return err
	}
	sf.mu.Lock()
	defer sf.mu.Unlock()
	sf.savedEra = m.Era
	return nil
}

// saveCheckpoint saves the manifest first. Recovery does not read the segments that a checkpoint covers, so where they
// end, and which runs are unsure, must be on record by then.
func (sf *stateFiles) saveCheckpoint(checkpoint []byte, covered int64) error {
	if err := sf.saveManifest(); err != nil {
		return err
	}
	sf.checkpoint.mu.Lock()
	defer sf.checkpoint.mu.Unlock()
	if err := sf.save(&sf.checkpoint, checkpointFormat.Wrap(checkpoint)); err != nil {
		return err
	}
	sf.mu.Lock()
	defer sf.mu.Unlock()
	sf.checkpointed = covered
	return nil
}

// save gives a file new contents. The caller holds the file's lock.
func (sf *stateFiles) save(f *stateFile, contents []byte) error {
	if bytes.Equal(contents, f.contents) {
		return nil
	}
	if err := sf.space.replaceFile(sf.dir.path(f.name), contents); err != nil {
		// The failure is recorded before the file's lock is released, so that nobody else tries again.
		sf.space.checkRetryableWrite(err)
		return err
	}
	sf.space.stateFileBytes.Add(int64(len(contents) - len(f.contents)))
	f.contents = contents
	return nil
}

// scrub rewrites either file if it is not as it was saved. If a start found that, the bookie would become unsure.
func (sf *stateFiles) scrub() {
	for _, f := range []*stateFile{&sf.manifest, &sf.checkpoint} {
		f.mu.Lock()
		data, err := disk.ReadFile(sf.dir.fs, sf.dir.path(f.name))
		if (err != nil || !bytes.Equal(data, f.contents)) && sf.ReadOnlyErr() == nil {
			sf.logger.Warn("a file is missing or damaged; writing it again", "file", f.name, "error", err)
			sf.space.checkRetryableWrite(sf.space.replaceFile(sf.dir.path(f.name), f.contents))
		}
		f.mu.Unlock()
	}
}
