package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/meta"
)

func newClusterBackup() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Save the cluster's metadata, for serve metastore --restore",
		Args:  takes("FILE"), ValidArgsFunction: cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault),
	}
	cmd.Long = cmd.Short + ".\n\nA backup holds no messages. If the metastore is down, it holds what the broker last knew."
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		path := args[0]
		if path == "" {
			return usagef("FILE is empty")
		}
		data, stale, err := c.Backup(ctx)
		if err != nil {
			return err
		}
		state, err := meta.DecodeBackup(data)
		if err != nil {
			return fmt.Errorf("cannot use what the broker sent: %w", err)
		}
		if stale && holdsNewer(path, state) {
			return fmt.Errorf("the broker cannot reach the metastore, and %s is newer than what it last knew; the file is unchanged", path)
		}
		if err := replaceFile(path, data); err != nil {
			if cause, ok := errors.AsType[*fs.PathError](err); ok {
				err = cause.Err // It names a temporary file.
			}
			return fmt.Errorf("cannot write %s: %w", path, err)
		}
		if stale {
			warnf("warning: the broker cannot reach the metastore, so this is what it last knew")
		}
		_, err = fmt.Printf("wrote %s: %s, %s\n", path, counted(len(state.Topics()), "topic"), humanize.IBytes(uint64(len(data))))
		return err
	})
	return cmd
}

// holdsNewer reports whether path is a later backup of the same cluster.
func holdsNewer(path string, than *meta.State) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return false
	}
	held, err := meta.DecodeBackup(data)
	return err == nil && held.Cluster().ID == than.Cluster().ID && held.Version() > than.Version()
}

// replaceFile leaves path with either its old contents or the new, whatever
// fails. Unlike a server's directory, the user's has no lock, so the temporary
// file has a name of its own.
func replaceFile(path string, data []byte) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	dir := filepath.Dir(path)
	f, err := os.CreateTemp(dir, ".quire-backup-*")
	if err != nil {
		return err
	}
	if _, err = f.Write(data); err == nil {
		err = f.Sync()
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		_ = os.Remove(f.Name())
		return err
	}
	return disk.OS{}.SyncDir(dir)
}
