package check

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// kubectl stands for a cluster that was installed with 3 bookies and scaled to 5. It
// logs each call, and fails the health check whose number is in UNHEALTHY.
const kubectl = `#!/bin/sh
shift 2
echo "$*" >>"$STATE/calls"
case "$*" in
"get statefulset/bookie --ignore-not-found"*) echo "$EXISTING" ;;
"get statefulset/bookie"*) echo 5 ;;
"get statefulset/metastore"*) echo 3 ;;
"apply view-last-applied"*) printf 'kind: %s\nspec:\n  minReadySeconds: 30\n  replicas: 3\n' "$3" ;;
"apply set-last-applied"*) cat >>"$STATE/recorded" ;;
exec*) [ "$(grep -c ^exec "$STATE/calls")" != "$UNHEALTHY" ] ;;
esac
`

// runScript returns kubernetes.sh's calls of kubectl, and what it recorded as last applied.
func runScript(t *testing.T, action string, env ...string) (calls []string, recorded string, _ error) {
	t.Helper()
	dir := t.TempDir()
	for name, text := range map[string]string{"kubectl": kubectl, "admin.token": "secret", "recorded": ""} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	cmd := exec.CommandContext(t.Context(), "../kubernetes.sh", action, dir)
	cmd.Env = append([]string{"PATH=" + dir + ":" + os.Getenv("PATH"), "STATE=" + dir}, env...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, output)
	}
	calls = strings.Split(strings.TrimSpace(read(t, filepath.Join(dir, "calls"))), "\n")
	return calls, read(t, filepath.Join(dir, "recorded")), err
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// steps reduces calls to those that restart pods or wait. An apply is named by the workloads that it selects.
func steps(t *testing.T, calls []string) (steps []string) {
	t.Helper()
	objects := build(t)
	for _, call := range calls {
		switch words := strings.Fields(call); {
		case words[0] == "exec":
			steps = append(steps, "healthy")
		case words[0] == "rollout":
			steps = append(steps, "ready")
		case words[0] == "scale":
			steps = append(steps, "scale "+words[1]+" "+words[len(words)-1])
		case words[0] == "patch":
			_, number, _ := strings.Cut(call, `"partition":`)
			steps = append(steps, "hold "+words[1]+" "+strings.TrimRight(number, "}"))
		case words[1] == "set-last-applied":
			steps = append(steps, "keep size")
		case words[1] == "--kustomize":
			_, text, _ := strings.Cut(call, "--selector ")
			selector, err := labels.Parse(text)
			if err != nil {
				t.Fatal(err)
			}
			for _, object := range objects {
				switch object.(type) {
				case *appsv1.StatefulSet, *appsv1.Deployment:
					if workload := object.(metav1.Object); selector.Matches(labels.Set(workload.GetLabels())) {
						steps = append(steps, "apply "+workload.GetName())
					}
				}
			}
		}
	}
	return steps
}

func TestApplyingTheManifestsLeavesTheSizeAlone(t *testing.T) {
	objects := build(t)
	if find[*appsv1.StatefulSet](t, objects, "bookie").Spec.Replicas != nil {
		t.Error("an apply would stop the bookies that kubectl scale has added, undrained")
	}
	if find[*appsv1.Deployment](t, objects, "broker").Spec.Replicas != nil {
		t.Error("an apply would stop the brokers that kubectl scale has added")
	}
}

func TestAnUpgradeKeepsTheSizeAndGoesInOrder(t *testing.T) {
	calls, recorded, err := runScript(t, "upgrade")
	if err != nil {
		t.Fatal(err)
	}
	want := []string{"healthy", "keep size", "keep size"}
	for _, set := range []struct {
		name string
		size int
	}{{"metastore", 3}, {"bookie", 5}} {
		want = append(want, fmt.Sprint("hold statefulset/", set.name, " ", set.size), "apply "+set.name)
		for pod := set.size - 1; pod >= 0; pod-- {
			want = append(want, fmt.Sprint("hold statefulset/", set.name, " ", pod), "ready", "healthy")
		}
	}
	want = append(want, "apply broker", "ready", "healthy")
	if got := steps(t, calls); !slices.Equal(got, want) {
		t.Errorf("the steps are\n%q, want\n%q", got, want)
	}
	const rest = "\nspec:\n  minReadySeconds: 30\n"
	if recorded != "kind: statefulset/bookie"+rest+"kind: deployment/broker"+rest {
		t.Errorf("the manifests last applied are recorded as\n%s", recorded)
	}
}

func TestAnUpgradeStopsWhileTheClusterIsUnhealthy(t *testing.T) {
	calls, _, err := runScript(t, "upgrade", "UNHEALTHY=5")
	got := steps(t, calls)
	if err == nil || !slices.Equal(got[len(got)-3:], []string{"hold statefulset/bookie 4", "ready", "healthy"}) {
		t.Errorf("it ended with %v, after %q", err, got)
	}
}

func TestOnlyANewClusterIsGivenASize(t *testing.T) {
	calls, _, err := runScript(t, "install")
	got := steps(t, calls)
	sized := slices.Contains(got, "scale statefulset/bookie 3") && slices.Contains(got, "scale deployment/broker 2")
	if err != nil || !sized {
		t.Errorf("it ended with %v, after %q", err, got)
	}
	calls, _, err = runScript(t, "install", "EXISTING=statefulset.apps/bookie")
	if got := steps(t, calls); err == nil || len(got) > 0 {
		t.Errorf("on a cluster that exists it ended with %v, after %q", err, got)
	}
}
