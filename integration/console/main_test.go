// Package console tests the web console in headless Chromium, against real processes.
package console

import (
	"flag"
	"os"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

var shots = flag.String("shots", "", "a directory, from the root of the checkout, to save screenshots in; the tests then wait for the charts to fill")

// quire is the binary under test, which TestMain sets.
var quire procs.Binary

func TestMain(m *testing.M) {
	// The binary is built from the main module, since this one lacks the command's dependencies.
	if err := os.Chdir("../.."); err != nil {
		panic(err)
	}
	procs.Main(m, &quire)
}
