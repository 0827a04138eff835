package client

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"testing"
)

func TestAPanicsReasonNamesTheHandlersFileAndLine(t *testing.T) {
	var line int
	mark := func() int { _, _, line, _ = runtime.Caller(1); return 0 }
	for name, handle := range map[string]func(context.Context, Job) error{
		"a call of panic": func(context.Context, Job) error { panic(mark()) },
		"a runtime error": func(_ context.Context, job Job) error { job.Value[mark()]++; return nil },
		"a library":       func(context.Context, Job) error { return fmt.Errorf("%s", strings.Repeat("x", mark()-1)) },
		"a long value":    func(context.Context, Job) error { panic(strings.Repeat("long\n", 100+mark())) },
	} {
		reason := settlementOf(nil, attempt(t.Context(), handle, Job{}), false).GetReason()
		first, _, _ := strings.Cut(reason, "\n")
		want := fmt.Sprint("jobs_test.go:", line)
		if !strings.HasPrefix(first, "panic: ") || !strings.Contains(first, want) {
			t.Errorf("%s: the reason %q does not name %s", name, reason, want)
		}
	}
}
