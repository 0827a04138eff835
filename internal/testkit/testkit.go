// Package testkit holds the few helpers that every suite of tests needs: waiting for a condition, failing on an
// error, and choosing how many tests run at once. It imports nothing of Quire, so any package's tests can use it.
package testkit

import (
	"errors"
	"flag"
	"runtime/debug"
	"slices"
	"strconv"
	"testing"
	"time"
)

// Timeout bounds every wait. It is there to end a test that hangs, not to time one.
const Timeout = 2 * time.Minute

const pollInterval = 10 * time.Millisecond

// Await polls until check returns nil. After Timeout it fails the test with the last error.
func Await(tb testing.TB, what string, check func() error) {
	tb.Helper()
	deadline := time.Now().Add(Timeout)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting until %s: %v", what, err)
		}
		time.Sleep(pollInterval)
	}
}

// Until polls until a condition holds.
func Until(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	Await(tb, what, func() error {
		if !holds() {
			return errors.New("it never happened")
		}
		return nil
	})
}

// Check fails the test if err is not nil.
func Check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Must returns a call's value, or fails the test with its error: data := Must(os.ReadFile(path))(t).
func Must[T any](value T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		Check(tb, err)
		return value
	}
}

// Race reports whether the tests were built with the race detector, which makes them several times slower.
func Race() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// Stride is the step of a long sweep through seeds or crash points. It is 1, except under the race detector, where a
// sample of them runs the same goroutines in a fraction of the time.
func Stride() int {
	if Race() {
		return 7
	}
	return 1
}

// SetParallel sets how many of a package's tests run at once, without the race detector and with it. Tests that
// mostly wait can far outnumber the cores. Call it from TestMain; -parallel on the command line overrides it.
func SetParallel(usual, withRace int) {
	limit := usual
	if Race() {
		limit = withRace
	}
	_ = flag.Set("test.parallel", strconv.Itoa(limit))
}
