package journal

// maxSpares is how many freed files are kept to be used again.
const maxSpares = 2

// reclaim frees the segments that have no live entry. It leaves those that the
// checkpoint does not cover, since recovery needs their other records.
func (j *Journal) reclaim() {
	for j.check(j.free(j.dead())) {
		select {
		case <-j.sweep:
		case <-j.failed:
			return
		case <-j.closing:
			return
		}
	}
}

// dead finds segments to free. A dead one stays dead, since whatever is written
// later lies in later segments.
func (j *Journal) dead() map[*segment]bool {
	j.mu.Lock()
	covered := j.between(1, j.covered)
	j.mu.Unlock()
	dead := make(map[*segment]bool)
	for _, s := range covered {
		select {
		case <-j.closing:
			return dead
		default:
		}
		live, err := j.live(s)
		if err != nil {
			j.Logger.Warn("cannot tell whether a segment is still needed", "segment", s.Number, "error", err)
		} else if !live {
			dead[s] = true
		}
	}
	return dead
}

// live reads a segment's index only once its witness has died. The next is of
// the newest ledger there, which is likely to be dropped last.
func (j *Journal) live(s *segment) (live bool, err error) {
	needed := func(r row) bool {
		j.mu.Lock()
		defer j.mu.Unlock()
		return j.table.needs(s.Number, r)
	}
	if needed(s.witness) {
		return true, nil
	}
	err = j.withIndex(s, func(x index) error {
		return x.walk(func(r row) bool {
			s.witness, live = row{ledger: r.ledger, interval: r.interval}, needed(r)
			return !live
		})
	})
	return live, err
}

func (j *Journal) free(dead map[*segment]bool) error {
	if len(dead) == 0 {
		return nil
	}
	j.mu.Lock()
	j.unlist(func(s *segment) bool { return dead[s] })
	j.mu.Unlock()
	if err := j.saveManifest(); err != nil {
		return err
	}
	for s := range dead {
		// A search that is under way finds nothing here, and mends nothing.
		s.mending.Lock()
		s.setMemory(make(memoryIndex))
		s.mending.Unlock()
		if err := j.remove(j.pathOf(s.Number, indexSuffix)); err != nil {
			return err
		}
		if err := j.discard(s.listing); err != nil {
			return err
		}
	}
	return nil
}

// discard keeps or removes the file of a segment that is durably unlisted.
func (j *Journal) discard(l listing) error {
	j.mu.Lock()
	keep := len(j.spares) < maxSpares
	if keep {
		j.spares = append(j.spares, l)
	}
	j.mu.Unlock()
	if keep {
		return nil
	}
	return j.remove(j.pathOf(l.Number, segmentSuffix))
}

func (j *Journal) remove(path string) error {
	if err := j.FS.Remove(path); !isMissing(err) {
		return err
	}
	return nil
}
