//go:build module

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const usersTest = `package app

import (
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/quiretest"
)

func TestRoundTrip(t *testing.T) {
	ctx, c := t.Context(), quiretest.Start(t).Client()
	if _, err := c.CreateTopic(ctx, "t", client.TopicSettings{}); err != nil {
		t.Fatal(err)
	}
	p, err := c.NewProducer(ctx, "t", client.ProducerConfig{})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := p.Send(ctx, client.Message{Value: []byte("hello")}); err != nil {
		t.Fatal(err)
	}
	r, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{"t"}})
	if err != nil {
		t.Fatal(err)
	}
	if m, err := r.Next(ctx); err != nil || string(m.Value) != "hello" {
		t.Fatalf("got %q, %v", m.Value, err)
	}
}
`

func TestAnotherModuleUsesTheClientAndQuiretest(t *testing.T) {
	const module = "github.com/quire-mq/quire"
	checkout, err := filepath.Abs("../..")
	if err != nil {
		t.Fatal(err)
	}
	downloads := filepath.Join(tool(t, ".", "go", "env", "GOMODCACHE"), "cache", "download")
	repo, app := t.TempDir(), t.TempDir()
	for name, value := range map[string]string{
		// Git reads none of the developer's settings, and finds the module in repo.
		"GIT_CONFIG_GLOBAL":   os.DevNull,
		"GIT_CONFIG_NOSYSTEM": "1",
		"GIT_CONFIG_COUNT":    "1",
		"GIT_CONFIG_KEY_0":    "url.file://" + repo + ".insteadOf",
		"GIT_CONFIG_VALUE_0":  "https://" + module,
		"GIT_ALLOW_PROTOCOL":  "file",
		"GOPRIVATE":           module,
		"GONOPROXY":           module,
		// The developer's module cache stands in for the proxy and is only read. The
		// made-up version goes in a cache that the test can remove.
		"GOPROXY":    "file://" + downloads,
		"GOSUMDB":    "off",
		"GOMODCACHE": t.TempDir(),
		"GOFLAGS":    "-modcacherw -trimpath",
		"GOWORK":     "off",
	} {
		t.Setenv(name, value)
	}

	// The commit holds the working tree as it is now, less what git ignores.
	tool(t, repo, "git", "init", "--quiet")
	tool(t, checkout, "git", "--git-dir", filepath.Join(repo, ".git"), "--work-tree", ".", "add", "--all")
	tool(t, repo, "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "--quiet", "--message", "Snapshot")
	tool(t, repo, "git", "tag", "v0.0.1")

	write(t, filepath.Join(app, "app_test.go"), usersTest)
	tool(t, app, "go", "mod", "init", "example.invalid/app")
	tool(t, app, "go", "mod", "edit", "-require", module+"@v0.0.1")
	tool(t, app, "go", "test", "-mod=mod", "-count=1", ".")

	if deps := tool(t, app, "go", "list", "-deps", module+"/client"); strings.Contains(deps, "hashicorp") || strings.Contains(deps, "prometheus") {
		t.Errorf("the client links the servers' libraries:\n%s", deps)
	}
}
