package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/trust"
)

// tokenFile returns the flag for a new file that has the text.
func tokenFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "token")
	write(t, path, text)
	return "--token-file=" + path
}

// caFile is tokenFile for --tls-ca.
func caFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), trust.CAFile)
	write(t, path, text)
	return "--tls-ca=" + path
}

// fromWindows returns a line as Notepad saves it, and as PowerShell does.
func fromWindows(line string) []string {
	line = strings.TrimSpace(line) + "\r\n"
	return []string{"\ufeff" + line, "\xff\xfe" + strings.Join(strings.Split(line, ""), "\x00") + "\x00"}
}

func TestTokens(t *testing.T) {
	t.Parallel()
	c := quire.NewAllInOne(t, "--log-level", "debug", "--segment-size", "1MiB").Secure().Start()
	server := c.Brokers[0]
	// said gathers all that might give a secret away.
	var said strings.Builder
	run := func(args ...string) procs.Result {
		got := c.Command(t, args...).Run()
		said.WriteString(got.Stdout + got.Stderr)
		return got
	}
	c.Command(t, "topic", "create", "orders").Output()
	secret := c.Command(t, "token", "create", "shop", "--produce", "orders", "--produce", "x*", "--consume", "*", "--produce-rate", "1mib").Output()
	shop, wrong := tokenFile(t, secret), authtoken.New()

	for _, text := range fromWindows(secret) {
		c.Command(t, "produce", "orders", tokenFile(t, text)).Input("lamp\n").Output()
	}
	for _, text := range fromWindows(read(t, filepath.Join(c.Secrets.Dir, trust.CAFile))) {
		c.Command(t, "topic", "list", caFile(t, text)).Output()
	}
	wantText(t, run("consume", "orders", "--group", "g", "--until-end", shop).Stdout, "lamp\nlamp\n")
	wantParts(t, run("token", "list", "--json").Stdout,
		`{"name":"shop","produce":["orders","x*"],"consume":["*"],"admin":[],"produce_rate":1048576,"consume_rate":0,"revoked":false}`)
	wantParts(t, run("token", "list").Stdout, "orders,x* ", " * ", "1MiB/s")

	wantError(t, run("topic", "delete", "orders", "--yes", shop), 1, `token "shop" may not administer topic "orders"`)
	wantError(t, run("topic", "list", tokenFile(t, wrong)), 1, "not one of this cluster's")
	wantError(t, run("topic", "list", "--token-file="), 1, "needs a token", "--token-file")
	wantError(t, run("topic", "list", "--token-file=", "--tls-ca="), 1, "needs TLS", "--tls-ca")
	wantError(t, run("topic", "list", "--tls-ca", filepath.Join(secrets.New(t).Dir, trust.CAFile)), 1, "not trusted", "--tls-ca")
	wantError(t, run("topic", "list", "--tls-ca="), 2, "needs --tls-ca")
	wantError(t, run("topic", "list", "--token-file", wrong), 2, "no such file")
	wantError(t, run("topic", "list", tokenFile(t, "\r\n")), 2, "empty")
	wantError(t, run("topic", "list", tokenFile(t, secret+wrong)), 2, "more than a token")
	wantError(t, run("token", "create", "idle"), 2, "--produce")
	wantError(t, run("token", "create", "shop", "--admin", "x"), 1, "already exists")
	wantError(t, run("token", "create", "wild", "--admin", "a*b"), 2, "only wildcard")
	wantError(t, run("token", "create", "two", "--admin", "a,b"), 2, "each right names one thing")
	wantError(t, run("token", "revoke", wrong), 1, "no token has that name")

	unwritable, err := os.Open(os.DevNull)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unwritable.Close() }()
	lost := c.Command(t, "token", "create", "lost", "--admin", "")
	lost.Stdout = unwritable
	wantError(t, lost.Run(), 1, "has been revoked")

	tail := c.Command(t, "consume", "orders", shop).Start()
	tail.Await("it prints", func() bool { return tail.Stdout() != "" })
	wantText(t, run("token", "revoke", "shop").Stdout, "revoked token shop\n")
	wantError(t, tail.Wait(), 1, "revoked")
	if listed := run("token", "list").Stdout; strings.Count(listed, "\n") != 2 {
		t.Errorf("only admin is left, but the list is:\n%s", listed)
	}
	wantParts(t, run("token", "list", "--all").Stdout, "lost", "shop", "revoked")

	backup := filepath.Join(t.TempDir(), "backup")
	c.Command(t, "cluster", "backup", backup).Output()
	_, metrics := server.Get("/metrics")
	wantParts(t, metrics, `quire_broker_denied_calls_total{reason="forbidden"} 1`)
	server.Signal(syscall.SIGTERM)
	places := map[string]string{"the commands' output": said.String(), "the metrics": metrics, "the log": server.Wait().Stderr, backup: read(t, backup)}
	wantParts(t, places[backup], "shop")
	err = filepath.WalkDir(server.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			places[path] = read(t, path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	for place, text := range places {
		for _, secret := range []string{strings.TrimSpace(secret), wrong, c.Secrets.Token} {
			if strings.Contains(text, secret) {
				t.Errorf("a secret is in %s", place)
			}
		}
	}
}
