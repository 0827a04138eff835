package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestAnAllInOneServerWithADamagedLogIsRestored(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"backup", "directory"} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			c := quire.NewAllInOne(t).Start()
			server, p := c.Brokers[0], newTopic(t, c)
			p.produce(numbers(0, 3)).Output()
			aside := t.TempDir()
			c.Command(t, "cluster", "backup", filepath.Join(aside, "backup")).Output()
			c.Command(t, "topic", "create", "later").Output()
			server.Signal(syscall.SIGTERM)
			server.Wait()

			dir := filepath.Join(server.Dir, "metastore")
			log := []byte(read(t, filepath.Join(dir, "raft.log")))
			log[strings.Index(string(log), "later")] ^= 1
			write(t, filepath.Join(dir, "raft.log"), string(log))
			server.Start()
			wantError(t, server.Wait(), 1, dir, "damaged", "move the directory aside", "--restore")

			if err := os.Rename(dir, filepath.Join(aside, "directory")); err != nil {
				t.Fatal(err)
			}
			server.Args = append(server.Args, "--restore", filepath.Join(aside, source))
			server.Start()
			server.AwaitReady()
			p.produce(numbers(3, 5)).Output()
			wantText(t, p.command("consume", "--until-end").Run().Stdout, numbers(0, 5))

			// The flag may stay, and restores nothing again.
			server.Kill()
			server.Start()
			server.AwaitReady()
			wantText(t, p.command("consume", "--until-end").Run().Stdout, numbers(0, 5))
		})
	}
}
