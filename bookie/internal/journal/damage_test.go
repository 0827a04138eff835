package journal

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/versioned"
)

// Where a bit lies, from the data of a group's first entry.
const (
	inData         = 3
	inRecordHeader = -20
	inGroupHeader  = -recordHeaderSize - 10
)

// bubble runs a test in which synctest.Wait lets the journal's background settle.
func bubble(t *testing.T, test func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(newRig(t)) })
}

// idle lets the journal vouch for its last group.
func idle() {
	time.Sleep(2 * idleTime)
	synctest.Wait()
}

func TestDamagedEntryIsRememberedUntilACopyReplacesIt(t *testing.T) {
	for name, entry := range map[string]int64{"sealed": 3, "being written": 58, "last": 59} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *rig) {
				r.fill(1, 0, 60)
				r.fill(2, 0, 1)
				r.flip(1, entry, inData)
				if got, err := r.Read(1, 0, 60, 1<<20); err != nil || int64(len(got)) != entry {
					r.t.Fatalf("read %d entries and %v; want the %d before the damage", len(got), err, entry)
				}
				for range 2 {
					r.wantLength(1, 1, entry, false)
					r.wantLength(2, 1, 1, true)
					r.wantErr(r.readErr(1, entry), ErrDamaged)
					r.wantEntries(1, entry+1, 60)
					idle()
					r.cutPower()
					r.start()
				}
				r.must(r.tryCopy(1, 5, 60))
				for range 2 {
					r.wantEntries(1, 0, 60)
					r.wantLength(1, 1, 60, true)
					r.cutPower()
					r.start()
				}
			})
		})
	}
}

func TestRepairInTheSameSegmentSupersedesTheDamage(t *testing.T) {
	bubble(t, func(r *rig) {
		r.fill(1, 0, 5)
		r.flip(1, 2, inData)
		r.wantErr(r.readErr(1, 2), ErrDamaged)
		r.must(r.tryCopy(1, 5, 6))
		r.wantEntries(1, 0, 6)
		r.stop()
		r.start()
		r.wantEntries(1, 0, 6)
		r.wantLength(1, 1, 6, true)
	})
}

func TestRecoveryNamesAnEntryWhoseDataIsDamaged(t *testing.T) {
	bubble(t, func(r *rig) {
		r.fill(2, 0, 2)
		r.fill(1, 0, 3)
		idle()
		r.cutPower()
		r.flip(1, 2, inData)
		r.start()
		r.wantLength(1, 1, 2, false)
		r.wantLength(2, 1, 2, true)
		r.wantErr(r.readErr(1, 2), ErrDamaged)
	})
}

func TestDamagedHeaderLeavesEveryEarlierRunUnsureForGood(t *testing.T) {
	for name, where := range map[string]int64{"record": inRecordHeader, "group": inGroupHeader} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *rig) {
				r.fill(1, 0, 3)
				r.fill(2, 0, 1)
				r.fill(1, 3, 5)
				r.cutPower()
				r.flip(2, 0, where)
				r.start()
				r.fill(3, 0, 2)
				r.wantErr(r.readErr(3, 2), ErrNoEntry)
				for range 2 {
					r.wantLength(1, 1, 5, false)
					r.wantLength(2, 1, 0, false)
					r.wantLength(3, 2, 2, true)
					r.wantEntries(1, 0, 5)
					r.wantErr(r.readErr(2, 0), ErrDamaged)
					r.stop()
					r.start()
				}
			})
		})
	}
}

func TestDamageAtTheEndOfASegmentIsShownByTheNext(t *testing.T) {
	bubble(t, func(r *rig) {
		r.fill(1, 0, 1)
		synctest.Wait()
		// With the manifest held, the segment is never on record as sealed.
		hold := r.disk.HoldSyncs(manifestFile)
		r.must(r.tryAppend(entries(1, 1, 40)...))
		r.fill(2, 0, 1)
		r.cutPower()
		hold.Release()
		r.flip(1, 1, inGroupHeader)
		r.start()
		r.wantLength(1, 1, 1, false)
		r.wantEntries(2, 0, 1)
	})
}

func TestEntryCannotPassForAGroup(t *testing.T) {
	bubble(t, func(r *rig) {
		r.fill(1, 0, 1)
		synctest.Wait()
		// The best that a user could do: a group for just the right place, which
		// says that far more has been synced, under a mark that is a guess.
		path, at := r.place(1, 0)
		at += int64(len(payload(1, 0))) + groupHeaderSize + recordHeaderSize
		forged := appendRecord(make([]byte, groupHeaderSize), record{kindEntry, 9, 0, 9}, []byte("forged"))
		signGroup(forged, label{Number: 1}, at, position{1, 4000})
		// And real groups, as in a backup of this very directory.
		r.must(r.tryAppend(Entry{Ledger: 1, ID: 1, Data: append(forged, r.contents(path)[:at]...)}))
		r.cutPower()
		// Two wrong bits pass for a torn write.
		r.must(r.disk.FlipBit(path, 8*(at+inGroupHeader)))
		r.must(r.disk.FlipBit(path, 8*(at+inGroupHeader)+1))
		r.start()
		r.wantLength(1, 1, 1, true)
		r.wantLength(9, 1, 0, true)
	})
}

func TestMissingOrShortSegmentCostsOnlyItsOwnEntries(t *testing.T) {
	for name, harm := range map[string]func(*rig, string, int64) error{
		"missing": func(r *rig, path string, _ int64) error { return r.disk.Mount().Remove(path) },
		"short":   func(r *rig, path string, at int64) error { return r.disk.Shorten(path, at+inData) },
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *rig) {
				r.fill(1, 0, 80)
				r.fill(2, 0, 30)
				r.stop()
				path, at := r.place(1, 30)
				r.must(harm(r, path, at))
				r.start()
				first, limit := r.Lacks(1, 0, 80)
				if first == 0 || first > 30 || limit <= 30 || limit > 60 || name == "short" && first != 30 {
					r.t.Fatalf("lacks entries %d up to %d", first, limit)
				}
				r.wantLength(1, 1, first, false)
				r.wantLength(2, 1, 30, true)
				r.wantErr(r.readErr(1, 30), ErrDamaged)
				r.wantEntries(1, limit, 80)
				r.must(r.tryCopy(1, 5, 80))
				r.wantEntries(1, 0, 80)
			})
		})
	}
}

func TestMissingOrShortLastSegmentIsNotATornTail(t *testing.T) {
	for _, missing := range []bool{false, true} {
		bubble(t, func(r *rig) {
			r.fill(1, 0, 3)
			r.cutPower()
			if path, at := r.place(1, 0); missing {
				r.must(r.disk.Mount().Remove(path))
			} else {
				r.must(r.disk.Shorten(path, at-recordHeaderSize-groupHeaderSize))
			}
			r.start()
			r.wantLength(1, 1, 0, false)
		})
	}
}

func TestDamageToDerivedFilesLosesNoEntry(t *testing.T) {
	harms := map[string]func(r *rig, path string, size int64) error{
		"missing":   func(r *rig, path string, _ int64) error { return r.disk.Mount().Remove(path) },
		"short":     func(r *rig, path string, size int64) error { return r.disk.Shorten(path, size/2) },
		"first bit": func(r *rig, path string, _ int64) error { return r.disk.FlipBit(path, 0) },
		"early bit": func(r *rig, path string, _ int64) error { return r.disk.FlipBit(path, 8*(indexHeaderSize+1)) },
		"late bit":  func(r *rig, path string, size int64) error { return r.disk.FlipBit(path, 8*(size-6)) },
	}
	for suffix, sure := range map[string]bool{indexSuffix: true, checkpointFile: false, manifestFile: false} {
		for name, harm := range harms {
			t.Run(suffix+" "+name, func(t *testing.T) {
				bubble(t, func(r *rig) {
					for entry := range int64(40) {
						r.fill(1, entry, entry+1)
						r.fill(2, entry, entry+1)
						r.fill(3, entry, entry+1)
					}
					r.bury(3, 4)
					r.stop()
					for _, path := range r.files(suffix) {
						r.must(harm(r, path, int64(len(r.contents(path)))))
					}
					for range 2 {
						r.start()
						for _, ledger := range []int64{1, 2} {
							r.wantEntries(ledger, 0, 40)
							r.wantLength(ledger, 1, 40, sure)
						}
						r.wantLength(3, 1, 0, false)
						r.cutPower()
					}
				})
			})
		}
	}
}

func TestNoSingleFaultInAnyFileMakesTheJournalLie(t *testing.T) {
	const length = 25
	for seed := range uint64(300) {
		bubble(t, func(r *rig) {
			random := rand.New(rand.NewPCG(seed, 1))
			for entry := range int64(length) {
				r.must(r.tryAppend(append(entries(1, entry, entry+1), entries(2, entry, entry+1)...)...))
			}
			if idle(); random.IntN(2) == 0 {
				r.stop()
			}
			r.cutPower()
			files := slices.DeleteFunc(r.files(""), func(path string) bool { return strings.HasSuffix(path, spareSuffix) })
			path := files[random.IntN(len(files))]
			at := random.Int64N(int64(len(r.contents(path))))
			if random.IntN(4) == 0 {
				r.must(r.disk.Shorten(path, at))
			} else {
				r.must(r.disk.FlipBit(path, 8*at))
			}
			r.start()
			for _, ledger := range []int64{1, 2} {
				readable := int64(length)
				for entry := range int64(length) {
					got, err := r.Read(ledger, entry, entry+1, 0)
					if errors.Is(err, ErrDamaged) {
						readable = min(readable, entry)
					} else if err != nil || !bytes.Equal(got[0], payload(ledger, entry)) {
						r.t.Fatalf("seed %d, %s at %d: entry %d of ledger %d is wrong: %v", seed, path, at, entry, ledger, err)
					}
				}
				if got, sure := r.Length(ledger, 1); got != readable || sure && got < length {
					r.t.Fatalf("seed %d, %s at %d: length %d, sure %t, with %d readable", seed, path, at, got, sure, readable)
				}
				r.must(r.tryCopy(ledger, 5, length))
				r.wantEntries(ledger, 0, length)
			}
		})
	}
}

func TestDiskOlderThanTheMetastoreKnowsIsUnsure(t *testing.T) {
	r := newRig(t)
	r.fill(1, 0, 2)
	r.stop()
	r.run = 3
	for range 2 {
		r.start()
		r.wantLength(1, 1, 2, false)
		r.wantLength(2, 3, 0, false)
		r.wantLength(3, 4, 0, true)
		r.cutPower()
	}
}

func TestReadErrorIsNotDamage(t *testing.T) {
	for _, suffix := range []string{segmentSuffix, indexSuffix} {
		r := newRig(t)
		r.fill(1, 0, 2)
		r.stop()
		r.start()
		r.disk.Inject(func(op disktest.Op) error {
			if op.Kind == disktest.Read && strings.HasSuffix(op.Path, suffix) {
				return syscall.EIO
			}
			return nil
		})
		r.wantErr(r.readErr(1, 0), syscall.EIO)
		r.disk.Inject(nil)
		r.wantLength(1, 1, 2, true)
		r.wantEntries(1, 0, 2)
	}
}

func TestNewerFormatIsRefusedByName(t *testing.T) {
	for file, format := range map[string]versioned.Format{manifestFile: manifestFormat, checkpointFile: checkpointFormat} {
		r := newRig(t)
		r.stop()
		format.Version++
		r.must(disk.Replace(r.disk.Mount(), testDir+"/"+file, format.Wrap(nil)))
		if err := r.tryStart(); !errors.Is(err, versioned.ErrNewer) || !strings.Contains(err.Error(), file) {
			t.Errorf("a newer %s gave %v", file, err)
		}
	}
}
