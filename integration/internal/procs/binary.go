package procs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/quire-mq/quire/internal/testkit"
)

// A Binary is the path of a quire executable.
type Binary string

// binaryVariable names a binary that is already built. The Makefile sets it, so that a run of many packages links the
// binary once.
const binaryVariable = "QUIRE_TEST_BINARY"

// Build returns the quire of this checkout, for one test. A package in which many tests need it uses Main.
func Build(tb testing.TB) Binary {
	tb.Helper()
	return testkit.Must(build(tb.TempDir()))(tb)
}

// Main is a TestMain that sets *quire before the package's tests run.
func Main(m *testing.M, quire *Binary) {
	dir, err := os.MkdirTemp("", "quire-binary-")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if *quire, err = build(dir); err != nil {
		panic(err)
	}
	m.Run()
}

// build compiles the command into dir, unless it is built already. If the tests have the race detector, so does the
// binary. Otherwise it is static, like a release.
func build(dir string) (Binary, error) {
	if path := os.Getenv(binaryVariable); path != "" {
		return Binary(path), nil
	}
	option, cgo := "-trimpath", "CGO_ENABLED=0"
	if testkit.Race() {
		option, cgo = "-race", "CGO_ENABLED=1"
	}
	path := filepath.Join(dir, "quire")
	cmd := exec.Command("go", "build", option, "-ldflags=-w", "-o", path, "github.com/quire-mq/quire/cmd/quire")
	cmd.Env = append(os.Environ(), cgo)
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("cannot build quire: %w\n%s", err, out)
	}
	return Binary(path), nil
}
