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
		held, err := heldBackup(path)
		if err != nil {
			return err
		}
		if stale && held != nil && held.Cluster().ID == state.Cluster().ID && held.Version() > state.Version() {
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
		return sayf("wrote %s: %s, %s", path, counted(len(state.Topics()), "topic"), humanize.IBytes(uint64(len(data))))
	})
	return cmd
}

// heldBackup returns the backup that is about to be replaced, if there is one.
// It refuses a file that holds anything else.
func heldBackup(path string) (*meta.State, error) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return nil, nil
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	held, err := meta.DecodeBackup(data)
	if err != nil {
		return nil, fmt.Errorf("%s exists and is not a backup that this release can read; remove it, or name another file", path)
	}
	return held, nil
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
