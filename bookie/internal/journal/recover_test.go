package journal

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/versioned"
)

func TestRecoveryNamesAnEntryWhoseDataIsDamaged(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(2, 0, 2)
		r.fill(1, 0, 3)
		idle()
		r.cutPower()
		r.flipBit(1, 2, inData)
		r.start()
		r.wantLength(1, 1, 2, false)
		r.wantLength(2, 1, 2, true)
		r.wantErr(r.readErr(1, 2), ErrDamaged)
	})
}

func TestDamagedHeaderLeavesEveryEarlierRunUnsureForGood(t *testing.T) {
	for name, where := range map[string]int64{"record": inRecordHeader, "group": inGroupHeader} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *fixture) {
				r.fill(1, 0, 3)
				r.fill(2, 0, 1)
				r.fill(1, 3, 5)
				r.cutPower()
				r.flipBit(2, 0, where)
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
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 1)
		synctest.Wait()
		// With the manifest held, the segment is never on record as sealed.
		hold := r.disk.HoldSyncs(manifestFile)
		r.must(r.tryAppend(entries(1, 1, 40)...))
		r.fill(2, 0, 1)
		r.cutPower()
		hold.Release()
		r.flipBit(1, 1, inGroupHeader)
		r.start()
		r.wantLength(1, 1, 1, false)
		r.wantEntries(2, 0, 1)
	})
}

func TestEntryCannotPassForAGroup(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 1)
		synctest.Wait()
		// The best that a user could do: a group for just the right place, which
		// says that far more has been synced, under a nonce that is a guess.
		path, at := r.locate(1, 0)
		at += int64(len(payload(1, 0))) + groupHeaderSize + recordHeaderSize
		forged := appendRecord(make([]byte, groupHeaderSize), record{kindEntry, 9, 0, 9}, []byte("forged"))
		finishGroup(forged, segmentID{Number: 1}, at, position{1, 4000})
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
	for name, corruption := range map[string]func(*fixture, string, int64) error{
		"missing": func(r *fixture, path string, _ int64) error { return r.disk.Mount().Remove(path) },
		"short":   func(r *fixture, path string, at int64) error { return r.disk.Shorten(path, at+inData) },
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *fixture) {
				r.fill(1, 0, 80)
				r.fill(2, 0, 30)
				r.stop()
				path, at := r.locate(1, 30)
				r.must(corruption(r, path, at))
				r.start()
				first, limit := r.Missing(1, 0, 80)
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
		bubble(t, func(r *fixture) {
			r.fill(1, 0, 3)
			r.cutPower()
			if path, at := r.locate(1, 0); missing {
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
	corruptions := map[string]func(r *fixture, path string, size int64) error{
		"missing":   func(r *fixture, path string, _ int64) error { return r.disk.Mount().Remove(path) },
		"short":     func(r *fixture, path string, size int64) error { return r.disk.Shorten(path, size/2) },
		"first bit": func(r *fixture, path string, _ int64) error { return r.disk.FlipBit(path, 0) },
		"early bit": func(r *fixture, path string, _ int64) error { return r.disk.FlipBit(path, 8*(indexHeaderSize+1)) },
		"late bit":  func(r *fixture, path string, size int64) error { return r.disk.FlipBit(path, 8*(size-6)) },
	}
	for suffix, sure := range map[string]bool{indexSuffix: true, checkpointFile: false, manifestFile: false} {
		for name, corruption := range corruptions {
			t.Run(suffix+" "+name, func(t *testing.T) {
				bubble(t, func(r *fixture) {
					for entry := range int64(40) {
						r.fill(1, entry, entry+1)
						r.fill(2, entry, entry+1)
						r.fill(3, entry, entry+1)
					}
					r.delete(3, 4)
					r.stop()
					for _, path := range r.files(suffix) {
						r.must(corruption(r, path, int64(len(r.contents(path)))))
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
		bubble(t, func(r *fixture) {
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

func TestNewerFormatIsRefusedByName(t *testing.T) {
	for file, format := range map[string]versioned.Format{manifestFile: manifestFormat, checkpointFile: checkpointFormat} {
		r := newFixture(t)
		r.stop()
		format.Version++
		r.must(disk.Replace(r.disk.Mount(), testDir+"/"+file, format.Wrap(nil)))
		if err := r.tryStart(); !errors.Is(err, versioned.ErrNewer) || !strings.Contains(err.Error(), file) {
			t.Errorf("a newer %s gave %v", file, err)
		}
	}
}

func TestDamageToUnsyncedGroupsIsNoTornWriteUnlessThePowerWasCut(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.buffer(time.Hour, 1, 0, 3)
		r.fill(2, 0, 1)
		r.kill()
		r.flipBit(1, 1, inData)
		r.start()
		r.wantLength(1, 1, 1, false)
		r.wantLength(2, 1, 1, true)
	})
}

func TestTableAndReplayDoNotGrowWithTheBytesStored(t *testing.T) {
	measure := func(rounds int64) (spans, segmentsRead int) {
		bubble(t, func(r *fixture) {
			for round := range rounds {
				// Each ledger is in some segments and not in others.
				for ledger := int64(1); ledger <= 50; ledger++ {
					r.fill(ledger, round, round+1)
				}
			}
			synctest.Wait()
			r.cutPower()
			read := make(map[string]bool)
			r.disk.Inject(func(op disktest.Op) error {
				if op.Kind == disktest.Read && strings.HasSuffix(op.Path, segmentSuffix) {
					read[op.Path] = true
				}
				return nil
			})
			r.start()
			r.disk.Inject(nil)
			segmentsRead = len(read)
			for ledger, l := range r.table.ledgers {
				spans += len(l.spans)
				r.wantEntries(ledger, 0, rounds)
			}
		})
		return spans, segmentsRead
	}
	for _, rounds := range []int64{3, 30} {
		if spans, read := measure(rounds); spans != 50 || read != 2 {
			t.Errorf("after %d rounds there are %d spans, and recovery reads %d segments", rounds, spans, read)
		}
	}
}

func TestDamagedPaddingCostsNothing(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.stop()
		r.segmentSize = 4 * largeGroup
		r.start()
		r.must(r.tryAppend(entries(1, 0, largeCount)...))
		r.fill(1, largeCount, largeCount+1)
		idle()
		r.cutPower()
		if _, at := r.locate(1, largeCount); (at-recordHeaderSize-groupHeaderSize)%disk.Block != 0 {
			t.Fatalf("the entry after a large group is at %d", at)
		}
		r.flipBit(1, largeCount, -recordHeaderSize-groupHeaderSize-1)
		r.start()
		r.wantLength(1, r.run-1, largeCount+1, true)
		r.wantEntries(1, 0, largeCount+1)
		if usage := r.Usage(); usage.Ledgers != 1 || usage.Damaged != 0 {
			t.Fatalf("the journal has %d ledgers, of which %d are damaged", usage.Ledgers, usage.Damaged)
		}
	})
}
