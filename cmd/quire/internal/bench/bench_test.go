package bench

import (
	"bytes"
	"compress/flate"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

func payload(size int, serial uint64) []byte {
	data := make([]byte, size)
	fill(data, serial)
	return data
}

func TestPayloadsAreRecognisedAndDoNotCompress(t *testing.T) {
	for _, size := range []int{MinSize, 100, 1024} {
		var packed bytes.Buffer
		w, _ := flate.NewWriter(&packed, flate.BestCompression)
		for serial := range uint64(500) {
			data := payload(size, serial)
			if got, ok := serialOf(data); !ok || got != serial {
				t.Fatalf("payload %d was read as %d, %v", serial, got, ok)
			}
			_, _ = w.Write(data)
		}
		if err := w.Close(); err != nil || packed.Len() < 500*size {
			t.Errorf("500 payloads of %d bytes shrank to %d, %v", size, packed.Len(), err)
		}
	}
	for _, other := range [][]byte{nil, make([]byte, 64), []byte("an order for sixteen widgets")} {
		if _, ok := serialOf(other); ok {
			t.Errorf("%q was taken for a payload", other)
		}
	}
}

func TestAuditFindsEachKindOfFault(t *testing.T) {
	const size = 21
	first := uint64(math.MaxUint64) // The serial numbers wrap.
	message := func(partition int, n uint64) client.Message {
		return client.Message{Partition: partition, Value: payload(size, first+n)}
	}
	altered := message(0, 1)
	altered.Value[size-1]++
	for want, messages := range map[string][]client.Message{
		"":          {message(1, 2), {Value: []byte("another's")}, message(0, 0), message(0, 99), message(0, 1)},
		"1 of 3":    {message(0, 0), message(0, 2)},
		"duplicate": {message(0, 0), message(0, 1), message(1, 1), message(0, 2)},
		"altered":   {message(0, 0), altered, message(0, 2)},
	} {
		a := newAudit(first, 3, size)
		var err error
		for i := 0; err == nil && i < len(messages); i++ {
			err = a.check(&messages[i])
		}
		if err == nil {
			err = a.finish()
		}
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func TestQuantilesAreWithinOnePercent(t *testing.T) {
	var h histogram
	h.add(0)
	h.add(math.MaxInt64)
	for ms := range time.Duration(998) {
		h.add((ms + 2) * time.Millisecond)
	}
	for q, want := range map[float64]float64{0.5: 0.5, 0.99: 0.99} {
		if got := h.quantile(q).Seconds(); math.Abs(got-want) > want/100 {
			t.Errorf("quantile %v is %vs, want %vs", q, got, want)
		}
	}
}

func TestLateMessageIsTimedFromWhenItWasDue(t *testing.T) {
	cfg := Config{Rate: 10, Duration: time.Hour}
	began := time.Now().Add(-time.Minute)
	if due, ok := cfg.awaitDue(t.Context(), began, 5); !ok || due != 500*time.Millisecond {
		t.Errorf("got %v, %v", due, ok)
	}
	if _, ok := cfg.awaitDue(t.Context(), began, 36_000); ok {
		t.Error("a message was due after the end")
	}
}

func TestWindowGrowsOnlyWhileMessagesDoNotQueue(t *testing.T) {
	for name, tc := range map[string]struct {
		inFlight    int
		first, rest time.Duration
		want        int64
	}{
		"a quick topic":    {0, time.Millisecond, 20 * time.Millisecond, 16 << 10},
		"a distant topic":  {0, 2 * time.Second, 2 * time.Second, 16 << 10},
		"a token's rate":   {0, time.Millisecond, time.Second, 33},
		"a window by flag": {7, time.Millisecond, time.Millisecond, 7},
	} {
		w, took := newWindow(Config{Size: 1 << 10, InFlight: tc.inFlight}), tc.first
		for range 20_000 {
			w.acquire(t.Context())
			w.release(took)
			took = tc.rest
		}
		if got := w.free.Load(); got != tc.want {
			t.Errorf("%s: the window is %d, want %d", name, got, tc.want)
		}
	}
}
