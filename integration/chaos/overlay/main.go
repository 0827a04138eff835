// Overlay prints the path of an overlay for "go build", which it writes into the directory given.
//
// A container has no clock of its own, and a static binary loads no library that could give it one. The overlay
// changes Go's standard library, and nothing of Quire, so that a trial can set the wall clock of a process wrong and
// make its syncs slow. machine.go.txt says how.
package main

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

//go:embed machine.go.txt
var machine string

// A patch adds text after an anchor, which must occur exactly once in a file of the standard library.
type patch struct{ file, anchor, text string }

var patches = []patch{
	{"time/time.go", "\tsec, nsec, mono := runtimeNow()\n", "\tsec = shiftClock(sec)\n"},
	{
		"syscall/syscall_linux.go", "func Syscall(trap, a1, a2, a3 uintptr) (r1, r2 uintptr, err Errno) {\n",
		"\tif trap == SYS_FSYNC || trap == SYS_FDATASYNC {\n\t\tdelaySync()\n\t}\n",
	},
}

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: overlay DIRECTORY")
		os.Exit(2)
	}
	path, err := write(os.Args[1])
	if err != nil {
		fmt.Fprintln(os.Stderr, "overlay:", err)
		os.Exit(1)
	}
	fmt.Println(path)
}

// sources returns the overlay's files, by their paths in the standard library.
func sources(library string) (map[string]string, error) {
	files := map[string]string{
		"syscall/machine.go": machine,
		"time/machine.go": "package time\n\nimport \"syscall\"\n\n" +
			"func shiftClock(sec int64) int64 { return syscall.ShiftClock(sec) }\n",
	}
	for _, p := range patches {
		source, err := os.ReadFile(filepath.Join(library, p.file))
		if err != nil {
			return nil, err
		}
		if count := strings.Count(string(source), p.anchor); count != 1 {
			return nil, fmt.Errorf("this version of Go has %q %d times in %s, not once", p.anchor, count, p.file)
		}
		files[p.file] = strings.Replace(string(source), p.anchor, p.anchor+p.text, 1)
	}
	return files, nil
}

func write(dir string) (string, error) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return "", err
	}
	library := filepath.Join(strings.TrimSpace(string(root)), "src")
	files, err := sources(library)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	replace := make(map[string]string)
	for name, source := range files {
		// Files that ended in .go would make a package of the directory.
		path := filepath.Join(dir, strings.ReplaceAll(name, "/", "-")+".txt")
		replace[filepath.Join(library, name)] = path
		if err := os.WriteFile(path, []byte(source), 0o644); err != nil {
			return "", err
		}
	}
	path := filepath.Join(dir, "overlay.json")
	contents, err := json.Marshal(map[string]any{"Replace": replace})
	return path, errors.Join(err, os.WriteFile(path, contents, 0o644))
}
