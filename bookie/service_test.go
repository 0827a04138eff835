package bookie_test

import (
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestPipelinedAppendsAndAFenceTakeEffectInOrder(t *testing.T) {
	t.Parallel()
	const before = 200
	b := newCluster(t).add()
	conn := b.pool.Conn(b.Addr())
	var calls sync.WaitGroup
	var fence bookieapi.BookieFenceResult
	appends := make([]bookieapi.BookieAppendResult, before+20)
	done := func(err error) {
		if err != nil {
			t.Error(err)
		}
		calls.Done()
	}
	calls.Add(len(appends) + 1)
	for i := range int64(len(appends)) {
		if i == before {
			conn.Go("fence", &bookieapi.BookieFenceArgs{Request: &bookieapi.FenceRequest{Bookie: b.id, Run: 1, Ledger: 1}}, &fence, done)
		}
		conn.Go("append", &bookieapi.BookieAppendArgs{Request: b.appendRequest(1, 1, i, i+1)}, &appends[i], done)
	}
	calls.Wait()
	for i, result := range appends {
		if refused := len(result.Success) > 0; result.Error != nil || refused != (i >= before) {
			t.Fatalf("append %d gave %v", i, &result)
		}
	}
	wantCode(t, appends[before].Success[0].Error, bookieapi.Code_FENCED)
	if !fence.Success.Equals(&bookieapi.FenceAnswer{Length: before, Sure: true}) {
		t.Errorf("the fence gave %v", &fence)
	}
	b.wantEntries(1, before)
	if fenced, err := b.api().Probe(t.Context(), b.id, []int64{1, 2}); err != nil || !slices.Equal(fenced, []int64{1}) {
		t.Errorf("the probe gave %v, %v", fenced, err)
	}
}

func TestBadRequestsAreRefusedByKind(t *testing.T) {
	t.Parallel()
	b := newCluster(t).add()
	must(t, b.append(1, 1, 0, 1))
	wantCode(t, b.append(2, 1, 1, 2), bookieapi.Code_WRONG_RUN)
	wantCode(t, b.append(1, 1, 2, 3), bookieapi.Code_OUT_OF_ORDER)
	wantCode(t, b.copy(2, 1, 1), bookieapi.Code_INVALID)
	wantCode(t, b.copy(2, 3, 1), bookieapi.Code_NO_SOURCE)
	_, err := b.read(1, 1, 2)
	wantCode(t, err, bookieapi.Code_NO_ENTRY)
	_, err = b.read(1, 1, 1)
	wantCode(t, err, bookieapi.Code_INVALID)

	// A generated client cannot leave its argument out.
	s := b.Service()
	_, appendErr := s.Append(t.Context(), nil)
	_, fenceErr := s.Fence(t.Context(), nil)
	_, readErr := s.Read(t.Context(), nil)
	for _, err := range []error{appendErr, fenceErr, readErr, s.Copy(t.Context(), nil)} {
		wantCode(t, err, bookieapi.Code_INVALID)
	}
}

func TestFailedSyncMakesTheBookieReadOnlyAndItSaysSo(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	must(t, b.append(1, 1, 0, 2))
	b.disk.Inject(disktest.Nth(1, syscall.EIO, disktest.Sync))
	// The sync that fails may be that of the next segment, so one more may pass.
	length := int64(2)
	for b.append(1, 1, length, length+1) == nil {
		length++
	}
	wantCode(t, b.append(1, 2, 0, 1), bookieapi.Code_READ_ONLY)
	b.wantFence(1, 1, length, true)
	b.wantEntries(1, length)
	if b.Ready() == nil {
		t.Error("the bookie is still ready")
	}
	testkit.Until(t, "the metastore has the reason", func() bool { return strings.Contains(c.record(b).ReadOnly, syscall.EIO.Error()) })

	b.disk.Inject(func(disktest.Op) error { return syscall.EIO })
	_, err := b.read(1, 0, 1)
	wantCode(t, err, bookieapi.Code_UNAVAILABLE)
}
