package cli

import (
	"context"
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/client"
)

// backlog is a source that always has its next value at hand.
type backlog struct {
	values []string
	next   int
}

func (*backlog) Buffered() bool { return true }

func (b *backlog) Next(context.Context) (client.Message, error) {
	if b.next == len(b.values) {
		return client.Message{}, io.EOF
	}
	b.next++
	return client.Message{Offset: int64(b.next - 1), Value: []byte(b.values[b.next-1])}, nil
}

// smallDisk fails the one write that passes its size, and takes any after that.
type smallDisk struct {
	strings.Builder
	size   int
	failed bool
}

func (d *smallDisk) Write(p []byte) (int, error) {
	if room := d.size - d.Len(); !d.failed && len(p) > room {
		d.failed = true
		n, _ := d.Builder.Write(p[:room])
		return n, syscall.ENOSPC
	}
	return d.Builder.Write(p)
}

func TestOnlyWholeLinesCountAsPrinted(t *testing.T) {
	values := []string{"a", "", "bcd", "longer than a chunk", "ef", "g", "hijklmn"}
	text := strings.Join(values, "\n") + "\n"
	for size := range len(text) + 1 {
		disk, printed := &smallDisk{size: size}, 0
		p := &printer{out: disk, chunk: 8, printed: func(m client.Message) {
			if printed++; m.Offset != int64(printed-1) {
				t.Errorf("size %d: offset %d is message %d to be printed", size, m.Offset, printed)
			}
		}}
		err := errors.Join(p.print(t.Context(), &backlog{values: values}, noCount), p.flush())
		if disk.String() != text[:size] || printed != strings.Count(text[:size], "\n") || (err == nil) != (size == len(text)) {
			t.Errorf("size %d: wrote %q, counted %d lines, and got %v", size, disk.String(), printed, err)
		}
	}
}
