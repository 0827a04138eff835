package containers

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
)

// Enough of a segment's layout to tell where its groups end. A group's header
// begins with the segment's mark and the size of its records.
const (
	firstGroup      = 512
	groupHeaderSize = 28
	markSize        = 8
)

// A segment is a journal file, whose bytes from firstGroup to end are fit to damage.
type segment struct {
	path    string
	content []byte
	end     int
}

// damageLimit returns where the last group but one begins. Damage past that could
// pass for a torn write, and beyond the last group is only unused space.
func damageLimit(content []byte) int {
	before, last := firstGroup, firstGroup
	for at := firstGroup; at+groupHeaderSize <= len(content); {
		mark := content[at : at+markSize]
		if !bytes.Equal(mark, content[firstGroup:firstGroup+markSize]) || binary.BigEndian.Uint64(mark) == 0 {
			break
		}
		before, last = last, at
		at += groupHeaderSize + int(binary.BigEndian.Uint32(content[at+markSize:]))
	}
	return before
}

// chooseSegment picks a segment of a bookie that is not running.
func chooseSegment(n *node, rng *rand.Rand) (segment, error) {
	paths, err := filepath.Glob(filepath.Join(n.data(), "*.segment"))
	if err != nil {
		return segment{}, err
	}
	for _, i := range rng.Perm(len(paths)) {
		content, err := os.ReadFile(paths[i])
		if err != nil {
			return segment{}, err
		}
		if end := damageLimit(content); end > firstGroup {
			return segment{paths[i], content, end}, nil
		}
	}
	return segment{}, fmt.Errorf("%s holds nothing to damage", n.Name)
}

func (s segment) anywhere(rng *rand.Rand) int { return firstGroup + rng.IntN(s.end-firstGroup) }

// flipBits damages a running bookie. It acts in Confirm, which is repeated until
// the bookie holds something to damage.
func flipBits(n *node, rng *rand.Rand) nemesis.Effect {
	return effect{
		confirm: func(ctx context.Context) (string, error) {
			// Left running, the bookie might reuse the file between the choice and the write.
			if err := n.pause(ctx); err != nil {
				return "", err
			}
			evidence, err := flipSome(n, rng)
			return evidence, errors.Join(err, n.unpause(context.WithoutCancel(ctx)))
		},
		heal: func(context.Context) error { return nil },
	}
}

func flipSome(n *node, rng *rand.Rand) (string, error) {
	s, err := chooseSegment(n, rng)
	if err != nil {
		return "", err
	}
	file, err := os.OpenFile(s.path, os.O_WRONLY, 0)
	if err != nil {
		return "", err
	}
	for range 1 + rng.IntN(16) {
		at := s.anywhere(rng)
		_, writeErr := file.WriteAt([]byte{s.content[at] ^ 1<<rng.IntN(8)}, int64(at))
		err = errors.Join(err, writeErr)
	}
	now, readErr := os.ReadFile(s.path)
	if err := errors.Join(err, file.Close(), readErr); err != nil {
		return "", err
	}
	changed := 0
	for at := range s.end {
		if now[at] != s.content[at] {
			changed++
		}
	}
	if changed == 0 {
		return "", fmt.Errorf("%s is unchanged", s.path)
	}
	return fmt.Sprintf("bytes changed in %s: %d", filepath.Base(s.path), changed), nil
}

func (c *Cluster) shorten(ctx context.Context, n *node, rng *rand.Rand) (nemesis.Effect, error) {
	return effect{
		confirm: func(context.Context) (string, error) {
			s, err := chooseSegment(n, rng)
			if err != nil {
				return "", err
			}
			if err := os.Truncate(s.path, int64(s.anywhere(rng))); err != nil {
				return "", err
			}
			info, err := os.Stat(s.path)
			if err != nil {
				return "", err
			}
			return fmt.Sprintf("%s held over %d bytes, and has %d", info.Name(), s.end, info.Size()), nil
		},
		heal: func(ctx context.Context) error { return c.start(ctx, n) },
	}, n.kill(ctx)
}
