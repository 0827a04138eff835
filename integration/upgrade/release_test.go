//go:build upgrade

package upgrade

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

// release is the commit of the last release, whose format is releaseFormat.
const (
	release       = "b4b3965"
	releaseFormat = 1
)

// buildRelease compiles the last release from the repository's history.
func buildRelease(t *testing.T) procs.Binary {
	t.Helper()
	dir := t.TempDir()
	run := func(dir string, args ...string) {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "CGO_ENABLED=0")
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("cannot build release %s, which needs the repository's history: %v: %v\n%s", release, args, err, out)
		}
	}
	run("../..", "git", "archive", "--output", filepath.Join(dir, "source.tar"), release)
	run(dir, "tar", "xf", "source.tar")
	run(dir, "go", "build", "-trimpath", "-buildvcs=false", "-o", "quire", "./cmd/quire")
	return procs.Binary(filepath.Join(dir, "quire"))
}
