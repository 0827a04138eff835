package containers

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"

	"github.com/quire-mq/quire/integration/chaos/internal/disks"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/internal/disk"
)

const (
	// diskSize bounds a bookie's disk, which takes only as much memory as it holds.
	diskSize = 1 << 30
	// slack is more than a bookie writes between the measuring of its disk and its shrinking.
	slack = 16 << 20

	backupFile = "backup"
)

// createDisk makes a node's directory, which for a bookie is a file system of its
// own. The host mounts it, since a tmpfs of Docker's is emptied at every stop.
func (c *Cluster) createDisk(ctx context.Context, n *node) error {
	if err := os.Mkdir(n.dir, 0o700); err != nil {
		return err
	}
	if n.Role == nemesis.Bookie {
		if _, err := run(ctx, "", "mount", "-t", "tmpfs", "-o", fmt.Sprint("mode=700,size=", diskSize), c.name, n.dir); err != nil {
			return err
		}
		c.undo = append(c.undo, func(ctx context.Context) error {
			_, err := run(ctx, "", "umount", n.dir)
			return err
		})
	}
	return os.Chown(n.dir, user, user)
}

func (n *node) resizeDisk(ctx context.Context, size uint64) error {
	_, err := run(ctx, "", "mount", "-o", fmt.Sprint("remount,size=", size), n.dir)
	return err
}

func (c *Cluster) wipe(ctx context.Context, n *node) (nemesis.Effect, error) {
	if err := n.kill(ctx); err != nil {
		return nil, err
	}
	held, err := os.ReadDir(n.data())
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	if err := c.erase(n); err != nil {
		return nil, err
	}
	return effect{
		confirm: func(context.Context) (string, error) {
			if _, err := os.Stat(n.data()); len(held) == 0 || !errors.Is(err, os.ErrNotExist) {
				return "", fmt.Errorf("%s has lost no files", n.Name)
			}
			return fmt.Sprintf("its %d files are gone", len(held)), nil
		},
		heal: func(ctx context.Context) error { return c.start(ctx, n) },
	}, nil
}

// erase empties a stopped node's disk.
func (c *Cluster) erase(n *node) error {
	n.wipes++
	return errors.Join(os.RemoveAll(n.data()), c.configure(n))
}

// oldDisk copies a node's directory while the node is paused, as a snapshot would.
func (c *Cluster) oldDisk(ctx context.Context, n *node) (nemesis.Effect, error) {
	old := filepath.Join(c.dir, "old-disk")
	if err := n.pause(ctx); err != nil {
		return nil, err
	}
	if err := errors.Join(copyDir(ctx, n.data(), old), n.unpause(context.WithoutCancel(ctx))); err != nil {
		return nil, err
	}
	return effect{
		confirm: func(ctx context.Context) (string, error) {
			latest, err := disks.Read(disk.OS{}, n.data())
			if err == nil {
				err = copyDir(ctx, old, n.data())
			}
			if err != nil {
				return "", err
			}
			now, err := disks.Read(disk.OS{}, n.data())
			if err != nil {
				return "", err
			}
			return latest.LostIn(now)
		},
		heal: func(context.Context) error { return os.RemoveAll(old) },
	}, nil
}

// copyDir replaces a directory with a copy of another, owners included.
func copyDir(ctx context.Context, from, to string) error {
	if err := os.RemoveAll(to); err != nil {
		return err
	}
	_, err := run(ctx, "", "cp", "--archive", from, to)
	return err
}

func tornWrite(n *node, bits int, rng *rand.Rand) nemesis.Effect {
	return effect{
		confirm: func(context.Context) (string, error) { return disks.DamageLastWrite(disk.OS{}, n.data(), bits, rng) },
		heal:    func(context.Context) error { return nil },
	}
}

// restore follows the steps of docs/tasks/backup.md.
func (c *Cluster) restore(ctx context.Context, nodes []*node, backup []byte) (nemesis.Effect, error) {
	if err := inParallel(nodes, func(n *node) error { return n.kill(ctx) }); err != nil {
		return nil, err
	}
	first := nodes[0]
	first.restoring = true
	if err := errors.Join(first.writeFile(backupFile, backup), inParallel(nodes, c.erase)); err != nil {
		return nil, err
	}
	return effect{
		confirm: func(ctx context.Context) (string, error) {
			return first.Name + " is ready on a new disk", c.Ready(ctx, first.Node)
		},
		heal: func(ctx context.Context) error {
			first.restoring = false
			return errors.Join(c.configure(first), inParallel(nodes[1:], func(n *node) error { return c.start(ctx, n) }))
		},
	}, c.start(ctx, first)
}

// fillDisk shrinks a bookie's disk to little more than it holds, and fills the rest.
func (c *Cluster) fillDisk(ctx context.Context, n *node) (nemesis.Effect, error) {
	var fs syscall.Statfs_t
	if err := syscall.Statfs(n.dir, &fs); err != nil {
		return nil, err
	}
	if err := n.resizeDisk(ctx, (fs.Blocks-fs.Bfree)*uint64(fs.Bsize)+slack); err != nil {
		return nil, err
	}
	filler := filepath.Join(n.dir, "ballast")
	return effect{
		confirm: func(ctx context.Context) (string, error) {
			const metric = "quire_bookie_out_of_space"
			if full, err := c.Metric(ctx, n.Node, metric); err != nil || full == 1 {
				return "the bookie says that it is out of space", err
			}
			// It may have freed some.
			return "", errors.Join(errors.New(metric+" is 0"), fill(filler))
		},
		heal: func(ctx context.Context) error {
			return errors.Join(os.Remove(filler), n.resizeDisk(ctx, diskSize))
		},
	}, fill(filler)
}

// fill lengthens a file until its disk is full.
func fill(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	block := make([]byte, 1<<20)
	for range diskSize / len(block) {
		if _, err = file.Write(block); err != nil {
			break
		}
	}
	if errors.Is(err, syscall.ENOSPC) {
		err = nil
	}
	return errors.Join(err, file.Close())
}
