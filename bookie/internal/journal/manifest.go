package journal

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/seal"
)

const manifestFile = "manifest"

var manifestFormat = seal.Format{Name: "manifest", Magic: [4]byte{'Q', 'M', 'A', 'N'}, Version: 1}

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
	// Last is the highest number that a segment has had.
	Last int64 `json:"last"`
}

type listing struct {
	label
	// Size is that of the file, as allocated or as it has since grown or been cut.
	Size int64 `json:"size"`
	// End is where a sealed segment's groups end. It is zero until then.
	End int64 `json:"end,omitempty"`
}

func (l listing) sealed() bool { return l.End > 0 }

// saveManifest makes the history and the list of segments durable as they now are.
func (j *Journal) saveManifest() error {
	j.saving.Lock()
	defer j.saving.Unlock()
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
	if err != nil || bytes.Equal(data, j.saved) {
		return err
	}
	if err := disk.Replace(j.FS, j.path(manifestFile), manifestFormat.Seal(data)); err != nil {
		// Before the lock is released, so that nobody else tries again.
		j.check(err)
		return err
	}
	j.saved = data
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
	run := max(was, recorded) + 1
	j.history.Run = run
	j.mu.Unlock()
	if was < recorded {
		j.Logger.Warn("the disk is older than the metastore knows it to be; unsure of all earlier runs", "run", was, "recorded", recorded)
	}
	return run, j.saveManifest()
}
