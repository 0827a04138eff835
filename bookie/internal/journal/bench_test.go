package journal

import (
	"fmt"
	"testing"

	"github.com/quire-mq/quire/internal/disk"
)

// BenchmarkAppend keeps the queue full, on the real disk.
func BenchmarkAppend(b *testing.B) {
	for _, c := range []struct{ size, ledgers int }{{100, 10_000}, {1 << 10, 4}, {128 << 10, 4}} {
		b.Run(fmt.Sprintf("%dB/%d ledgers", c.size, c.ledgers), func(b *testing.B) {
			j, err := Open(options(disk.OS{}, b.TempDir(), 64<<20))
			if err != nil {
				b.Fatal(err)
			}
			defer j.Close()
			data := make([]byte, c.size)
			batch := make([]Entry, max(1, 64<<10/c.size))
			b.SetBytes(int64(len(batch) * c.size))
			b.ReportAllocs()
			for n := 0; b.Loop(); {
				for i := range batch {
					batch[i] = Entry{Ledger: int64(1 + n%c.ledgers), ID: int64(n / c.ledgers), Data: data}
					n++
				}
				if _, refusals, err := j.Append(b.Context(), batch); err != nil || refusals != nil {
					b.Fatal(refusals, err)
				}
			}
		})
	}
}
