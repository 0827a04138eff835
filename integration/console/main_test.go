// Package console tests the web console in headless Chromium, against real processes.
package console

import (
	"flag"
	"os"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

var shots = flag.String("shots", "", "a directory, from the root of the checkout, to save screenshots in; the tests then wait for the charts to fill")

// quire is built once, outside the checkout, before any test runs.
var quire procs.Binary

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "quire-console-")
	if err == nil {
		defer func() { _ = os.RemoveAll(dir) }()
		// This module lacks the command's dependencies.
		err = os.Chdir("../..")
	}
	if err == nil {
		quire, err = procs.Build(dir)
	}
	if err != nil {
		panic(err)
	}
	m.Run()
}
