// Package kafkaclients runs other projects' Kafka clients, and their own test suites, against real processes.
//
// The suites are modules that go.mod requires, and testdata/*.failures lists the tests that each is expected to fail.
// To run one of a suite's tests, and see its output:
//
//	go test -v -run 'TestSarama/TestFuncProducing$' -output
package kafkaclients

import (
	"flag"
	"os"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

var showOutput = flag.Bool("output", false, "show what a suite's tests print, even if they end as expected")

// These are set by TestMain.
var (
	// quire is the binary under test.
	quire procs.Binary
	// moduleDir is this module's directory.
	moduleDir string
)

func TestMain(m *testing.M) {
	// Most of the tests wait for rebalances and timeouts.
	testkit.SetParallel(10, 4)
	var err error
	if moduleDir, err = os.Getwd(); err != nil {
		panic(err)
	}
	// The binary is built from the main module, since this one lacks the command's dependencies.
	if err := os.Chdir("../.."); err != nil {
		panic(err)
	}
	procs.Main(m, &quire)
}
