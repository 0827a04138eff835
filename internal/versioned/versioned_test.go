package versioned

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
)

var format = Format{Name: "test file", Magic: [4]byte{'T', 'E', 'S', 'T'}, Version: 1}

func TestWrappedBytesRoundTripAndAnyDamageShows(t *testing.T) {
	source := rand.NewChaCha8([32]byte{1})
	for size := range 40 {
		payload := make([]byte, size)
		_, _ = source.Read(payload)
		data := format.Wrap(payload)
		if got, err := format.Unwrap(data); err != nil || !bytes.Equal(got, payload) {
			t.Fatalf("size %d: got %x, %v", size, got, err)
		}
		for i := range data {
			flipped := bytes.Clone(data)
			flipped[i] ^= 1 << (i % 8)
			for _, damaged := range [][]byte{flipped, data[:i]} {
				if _, err := format.Unwrap(damaged); !errors.Is(err, ErrDamaged) {
					t.Fatalf("size %d, damage at %d: got %v", size, i, err)
				}
			}
		}
	}
}

func TestNewerFormatIsRefusedByName(t *testing.T) {
	newer := format
	newer.Version = 2
	_, err := format.Unwrap(newer.Wrap(nil))
	if !errors.Is(err, ErrNewer) || !strings.Contains(err.Error(), "test file") || !strings.Contains(err.Error(), "format 2") {
		t.Fatalf("got %v", err)
	}
}

func FuzzUnwrap(f *testing.F) {
	f.Add(format.Wrap([]byte("payload")))
	f.Fuzz(func(t *testing.T, data []byte) {
		if payload, err := format.Unwrap(data); err == nil && !bytes.Equal(format.Wrap(payload), data) {
			t.Fatal("unwrapped what Wrap would not have made")
		}
	})
}
