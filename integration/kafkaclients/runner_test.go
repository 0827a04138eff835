package kafkaclients

// This file runs another project's test suite. The suites use fixed addresses, and some of their tests count every topic
// or group. So each test gets a network namespace that has only loopback, and a new cluster in it. To enter the
// namespace, this binary runs itself again, with a job in its environment.

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/spawn"
	"github.com/quire-mq/quire/internal/testkit"
)

// testTimeout ends one of a suite's tests that hangs.
const testTimeout = 3 * time.Minute

const jobVariable = "QUIRE_SUITE_JOB"

// A suite is the tests of one package.
type suite struct {
	name, pkg, tags string
	// files is a pattern of the files whose tests are run. Examples are never run, since some dial other hosts.
	files string
	// helper is a command that start needs, if any.
	helper string
	edits  []edit
	env    []string
	// seed is set if many of the tests need no cluster. It is the address at which the others look for one.
	seed string
	// start runs in the namespace, and is given the helper's path.
	start func(t *testing.T, helper string) *procs.Cluster
}

// An edit replaces some text in a file of the suite's package. It is for a test that would otherwise
// stop short of the behaviour that it is about.
type edit struct{ file, old, new string }

// A job is one run of a suite's binary.
type job struct {
	Binary, Helper, Dir string
	// Test is a test or a subtest, and Skip has subtests of it to leave out.
	Test string
	Skip []string
	// StopAt, if set, is the text with which the test is expected to fail. Some tests hang after they have printed it.
	StopAt string
	// Report is the file for the job's report.
	Report string
}

// A report is how a job ended.
type report struct {
	Output string
	// Failed is set if the binary did not exit with 0.
	Failed bool
	// Offline is set if the test passed without looking for a cluster.
	Offline bool
}

// An outcome is how a test that ended as expected is counted.
type outcome string

const (
	passed        outcome = "passed against a broker"
	passedOffline outcome = "passed without needing one"
	skipped       outcome = "skipped by the suite"
	failedListed  outcome = "failed as listed"
	subtestListed outcome = "subtests of other tests failed as listed"
)

func (s suite) run(t *testing.T) {
	t.Helper()
	if text := os.Getenv(jobVariable); text != "" {
		var j job
		testkit.Check(t, json.Unmarshal([]byte(text), &j))
		s.runInside(t, j)
		return
	}
	t.Parallel()
	base, tests := s.build(t)
	failures := s.expectedFailures(t, tests)
	var mu sync.Mutex // It guards counts.
	counts := make(map[outcome]int)
	t.Cleanup(func() {
		for _, o := range []outcome{passed, passedOffline, skipped, failedListed, subtestListed} {
			fmt.Printf("%s: %d %s\n", s.name, counts[o], o)
		}
	})
	parent := t.Name()
	add := func(j job) {
		t.Run(j.Test, func(t *testing.T) {
			t.Parallel()
			j.StopAt = failures[j.Test].text
			o := judge(t, j.Test, failures[j.Test], runOutside(t, parent, j))
			mu.Lock()
			defer mu.Unlock()
			counts[o]++
		})
	}
	for _, test := range tests {
		whole := base
		whole.Test = test
		// A listed subtest runs alone, since its panic would end the others.
		for _, listed := range slices.Sorted(maps.Keys(failures)) {
			if strings.HasPrefix(listed, test+"/") {
				subtest := base
				subtest.Test, whole.Skip = listed, append(whole.Skip, listed)
				add(subtest)
			}
		}
		add(whole)
	}
}

var testFunction = regexp.MustCompile(`(?m)^func (Test\w*)\(\w+ \*testing\.T\)`)

// build compiles the suite, and finds its tests in its source. Asking the binary would run its TestMain.
func (s suite) build(t *testing.T) (_ job, tests []string) {
	t.Helper()
	dir := t.TempDir()
	j := job{Binary: filepath.Join(dir, "suite"), Helper: filepath.Join(dir, "helper")}
	var pkg listing
	testkit.Check(t, json.Unmarshal(goCommand(t, "list", "-json", "-tags", s.tags, s.pkg), &pkg))
	j.Dir = pkg.Dir
	goCommand(t, "test", "-c", "-modfile", s.applyEdits(t, pkg), "-vet=off", "-ldflags=-s -w", "-tags", s.tags, "-o", j.Binary, s.pkg)
	if s.helper != "" {
		goCommand(t, "build", "-ldflags=-s -w", "-o", j.Helper, s.helper)
	}
	for _, name := range slices.Concat(pkg.TestGoFiles, pkg.XTestGoFiles) {
		if testkit.Must(filepath.Match(s.files, name))(t) {
			source := testkit.Must(os.ReadFile(filepath.Join(pkg.Dir, name)))(t)
			for _, match := range testFunction.FindAllSubmatch(source, -1) {
				tests = append(tests, string(match[1]))
			}
		}
	}
	if len(tests) == 0 {
		t.Fatalf("%s has no tests", s.pkg)
	}
	return j, tests
}

// A listing is what "go list" says of a package.
type listing struct {
	Dir                       string
	TestGoFiles, XTestGoFiles []string
	Module                    struct{ Path, Dir string }
}

// applyEdits makes the edits in a temporary copy of the suite's module, and returns the path of a go.mod that uses it.
func (s suite) applyEdits(t *testing.T, pkg listing) string {
	t.Helper()
	dir := t.TempDir()
	copied, goMod := filepath.Join(dir, "module"), filepath.Join(dir, "go.mod")
	testkit.Check(t, os.CopyFS(copied, os.DirFS(pkg.Module.Dir)))
	for _, e := range s.edits {
		path := filepath.Join(copied, strings.TrimPrefix(pkg.Dir, pkg.Module.Dir), e.file)
		text := string(testkit.Must(os.ReadFile(path))(t))
		if !strings.Contains(text, e.old) {
			t.Fatalf("%s does not have %q", e.file, e.old)
		}
		testkit.Check(t, os.WriteFile(path, []byte(strings.ReplaceAll(text, e.old, e.new)), 0o600))
	}
	for _, name := range []string{"go.mod", "go.sum"} {
		testkit.Check(t, os.WriteFile(filepath.Join(dir, name), testkit.Must(os.ReadFile(filepath.Join(moduleDir, name)))(t), 0o600))
	}
	goCommand(t, "mod", "edit", "-replace", pkg.Module.Path+"="+copied, goMod)
	return goMod
}

func goCommand(t *testing.T, args ...string) []byte {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Stderr = moduleDir, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("go %v: %v\n%s", args, err, &stderr)
	}
	return out
}

// A failure is why a test is expected to fail, and some text that it prints only when it fails in that way.
type failure struct{ reason, text string }

// expectedFailures reads the suite's list. Each paragraph has a line "reason: ", a line "prints: ", and then one test or
// subtest on each line.
func (s suite) expectedFailures(t *testing.T, tests []string) map[string]failure {
	t.Helper()
	path := filepath.Join(moduleDir, "testdata", s.name+".failures")
	failures := make(map[string]failure)
	var current failure
	for line := range strings.Lines(string(testkit.Must(os.ReadFile(path))(t))) {
		line = strings.TrimSpace(line)
		test, _, _ := strings.Cut(line, "/")
		switch key, value, _ := strings.Cut(line, ": "); {
		case line == "":
			current = failure{}
		case key == "reason":
			current.reason = value
		case key == "prints":
			current.text = value
		case slices.Contains(tests, test) && current.reason != "" && current.text != "":
			failures[line] = current
		default:
			t.Fatalf("%s: %q must be one of the suite's tests, after a reason and what it prints", path, line)
		}
	}
	return failures
}

// judge fails the test unless it has ended as expected. The failure is blank for a test that is not listed.
func judge(t *testing.T, test string, listed failure, r report) outcome {
	t.Helper()
	printed := func(prefix string) bool {
		return regexp.MustCompile(`(?m)` + prefix + regexp.QuoteMeta(test) + `( |$)`).MatchString(r.Output)
	}
	if *showOutput {
		t.Log(r.Output)
	}
	switch {
	case !printed("=== RUN +"):
		t.Fatalf("it did not run:\n%s", shorten(r.Output))
	case listed.reason == "" && r.Failed:
		t.Fatalf("it failed, and is not listed:\n%s", shorten(r.Output))
	case listed.reason != "" && !r.Failed:
		t.Fatalf("it did not fail, but is listed: %s", listed.reason)
	case !strings.Contains(r.Output, listed.text):
		t.Fatalf("it failed without printing %q:\n%s", listed.text, shorten(r.Output))
	case r.Failed && strings.Contains(test, "/"):
		return subtestListed
	case r.Failed:
		return failedListed
	case strings.Contains(r.Output, "--- SKIP: "+test+"/") && !strings.Contains(r.Output, "--- PASS: "+test+"/"),
		printed("--- SKIP: "):
		// A test passes if all its subtests are skipped, but has shown nothing.
		return skipped
	case r.Offline:
		return passedOffline
	}
	return passed
}

// shorten keeps the start and the end of a long output.
func shorten(output string) string {
	const part = 16 << 10
	if len(output) <= 2*part {
		return output
	}
	return output[:part] + "\n[...]\n" + output[len(output)-part:]
}

// runOutside makes a namespace, in which the suite's test in this binary runs the job.
func runOutside(t *testing.T, suiteTest string, j job) (r report) {
	t.Helper()
	j.Report = filepath.Join(t.TempDir(), "report.json")
	args := []string{"--net", "sh", "-c", `PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"`, "sh"}
	if os.Getuid() != 0 {
		args = slices.Insert(args, 0, "--map-root-user")
	}
	cmd := exec.Command("unshare", append(args, testkit.Must(os.Executable())(t), "-test.run", pattern(suiteTest))...)
	cmd.Dir, cmd.SysProcAttr = moduleDir, spawn.DieWithParent()
	cmd.Env = append(os.Environ(), "QUIRE_TEST_BINARY="+string(quire), jobVariable+"="+string(testkit.Must(json.Marshal(j))(t)))
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("the cluster or its namespace failed: %v\n%s", err, shorten(string(out)))
	}
	testkit.Check(t, json.Unmarshal(testkit.Must(os.ReadFile(j.Report))(t), &r))
	return r
}

// runInside runs the job, with a cluster if it needs one. It fails only if a node does.
func (s suite) runInside(t *testing.T, j job) {
	t.Helper()
	r := s.runOffline(t, j)
	if !r.Offline {
		c := s.start(t, j.Helper)
		r = s.runBinary(t.Context(), j)
		for _, n := range c.Nodes() {
			if status, _ := n.Get("/healthz"); status == 0 {
				t.Fatalf("%v does not answer after the test", n.Args)
			}
		}
		for _, n := range c.Brokers {
			r.Output += fmt.Sprintf("\nThe log of the broker at %s:\n%s", n.Addr, n.Stderr())
		}
	}
	testkit.Check(t, os.WriteFile(j.Report, testkit.Must(json.Marshal(r))(t), 0o600))
}

// runOffline tries the job without a cluster, and gives up as soon as anything connects to the seed.
func (s suite) runOffline(t *testing.T, j job) report {
	t.Helper()
	if s.seed == "" {
		return report{}
	}
	listener := testkit.Must(net.Listen("tcp", s.seed))(t)
	defer func() { _ = listener.Close() }()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		conn, err := listener.Accept()
		cancel()
		if err == nil {
			_ = conn.Close()
		}
	}()
	r := s.runBinary(ctx, j)
	r.Offline = !r.Failed && ctx.Err() == nil
	return r
}

func (s suite) runBinary(ctx context.Context, j job) report {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	cmd := exec.CommandContext(ctx, j.Binary, "-test.v", "-test.parallel=8", "-test.timeout", testTimeout.String(),
		"-test.run", pattern(j.Test), "-test.skip", pattern(j.Skip...))
	output := &watchedOutput{text: []byte(j.StopAt), found: cancel}
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = j.Dir, s.env, output, output, spawn.DieWithParent()
	err := cmd.Run()
	return report{Output: string(output.written), Failed: err != nil}
}

// A watchedOutput keeps what is written to it, and calls found once that has the text, unless the text is empty.
type watchedOutput struct {
	written, text []byte
	found         func()
}

func (w *watchedOutput) Write(data []byte) (int, error) {
	from := max(len(w.written)-len(w.text), 0)
	w.written = append(w.written, data...)
	if len(w.text) > 0 && bytes.Contains(w.written[from:], w.text) {
		w.found()
	}
	return len(data), nil
}

// pattern returns the value of -test.run or -test.skip that matches exactly these tests.
func pattern(tests ...string) string {
	var patterns []string
	for _, test := range tests {
		patterns = append(patterns, "^"+strings.ReplaceAll(regexp.QuoteMeta(test), "/", "$/^")+"$")
	}
	return strings.Join(patterns, "|")
}
