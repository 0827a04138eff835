package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/userfile"
)

func newCluster() *cobra.Command {
	return commandGroup("cluster", "Inspect and operate the cluster",
		newClusterStatus(), newClusterMove(), newClusterDrain(), newClusterForget(), newClusterBackup())
}

func newClusterStatus() *cobra.Command {
	cmd := command("status", "Show every node, and exit 1 unless the cluster is healthy")
	wait := cmd.Flags().Bool("wait", false, "return once the cluster is healthy, or fail at --timeout")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, _ []string) error {
		waiting, cancel := context.WithTimeout(ctx, c.timeout())
		defer cancel()
		status, err := c.ClusterStatus(ctx)
		if err != nil {
			return err
		}
		// If the brokers stop answering, the last status is still worth showing.
		for pause := new(backoff.Backoff); *wait && !status.Healthy && pause.Wait(waiting); {
			if next, err := c.ClusterStatus(waiting); err == nil {
				status = next
			}
		}
		if err := show(describeCluster(status)); err != nil || status.Healthy {
			return err
		}
		return unhealthyError(status.Problems)
	})
	return cmd
}

func unhealthyError(problems []string) error {
	text := "the cluster is not healthy"
	if len(problems) > 0 {
		text += ": " + problems[0]
	}
	if len(problems) > 1 {
		text += fmt.Sprintf(" (and %s)", counted(len(problems)-1, "other problem"))
	}
	return errors.New(text)
}

type clusterStatus struct {
	Healthy         bool         `json:"healthy"`
	Problems        []string     `json:"problems"`
	UnderReplicated int64        `json:"under_replicated"`
	Format          int          `json:"format"`
	Brokers         []nodeStatus `json:"brokers"`
	Bookies         []nodeStatus `json:"bookies"`
	Metastore       []nodeStatus `json:"metastore"`
}

type nodeStatus struct {
	ID       string `json:"id"`
	Address  string `json:"address"`
	Version  string `json:"version"`
	Format   int    `json:"format"`
	Live     bool   `json:"live"`
	Draining bool   `json:"draining"`
	Writable *bool  `json:"writable,omitempty"`
	Leader   *bool  `json:"leader,omitempty"`
	Note     string `json:"note,omitempty"`
}

func describeCluster(s client.ClusterStatus) clusterStatus {
	status := clusterStatus{
		Healthy: s.Healthy, Problems: orEmpty(s.Problems), UnderReplicated: s.UnderReplicated, Format: s.Format,
		Brokers: convert(s.Brokers, describeNode), Bookies: convert(s.Bookies, describeNode),
		Metastore: convert(s.Metastore, describeNode),
	}
	for i, n := range s.Bookies {
		status.Bookies[i].Writable = &n.Writable
	}
	for i, n := range s.Metastore {
		status.Metastore[i].Leader = &n.Leader
	}
	return status
}

func describeNode(n client.NodeStatus) nodeStatus {
	return nodeStatus{
		ID: n.ID, Address: n.Address, Version: n.Version, Format: n.Format,
		Live: n.Live, Draining: n.Draining, Note: n.Note,
	}
}

func (s clusterStatus) text(p *page) {
	if !s.Healthy {
		p.linef("not healthy")
		for _, problem := range s.Problems {
			p.linef("  %s", problem)
		}
		p.linef("")
	}
	p.row("ROLE", "ID", "ADDRESS", "VERSION", "STATE")
	rows := func(role string, nodes []nodeStatus) {
		for _, n := range nodes {
			p.row(role, n.ID, n.Address, n.Version, n.state())
		}
	}
	rows("broker", s.Brokers)
	rows("bookie", s.Bookies)
	rows("metastore", s.Metastore)
	p.linef("")
	p.linef("cluster format %d", s.Format)
	if s.Healthy {
		p.linef("healthy")
	}
}

func (n nodeStatus) state() string {
	words := []string{"live"}
	switch {
	case !n.Live:
		words = []string{"down"}
	case n.Leader != nil && *n.Leader:
		words = append(words, "leader")
	}
	if n.Note != "" {
		words = append(words, n.Note)
	}
	return strings.Join(words, ", ")
}

func newClusterMove() *cobra.Command {
	cmd := command("move TOPIC PARTITION --to BROKER_ADDR", "Hand a partition to another broker, copying no messages")
	to := cmd.Flags().String("to", "", "the broker's `ADDR`, as cluster status shows it")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		var partition int
		if err := (number{&partition, 0, limits.Partitions - 1}).Set(args[1]); err != nil {
			return usagef("PARTITION is %q: %w", args[1], err)
		}
		if *to == "" {
			return usagef("--to is required")
		}
		if err := c.MovePartition(ctx, args[0], partition, *to); err != nil {
			return err
		}
		return sayf("partition %d of %s is served by %s", partition, args[0], *to)
	})
	return cmd
}

func newClusterDrain() *cobra.Command {
	cmd := command("drain ADDR", "Empty a node, and return when it is safe to stop for good",
		"The drain goes on if this command is interrupted; run it again to wait. --timeout",
		"bounds the time without an answer from the cluster, not the drain.")
	cancel := cmd.Flags().Bool("cancel", false, "let a draining node take work again")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if *cancel {
			if err := c.CancelDrain(ctx, args[0]); err != nil {
				return err
			}
			return sayf("%s is in service; any drain of it is cancelled", args[0])
		}
		return drain(ctx, c, args[0])
	})
	return cmd
}

func drain(ctx context.Context, c *connection, node string) error {
	// progressInterval spaces the lines that only count down, so that a long drain's log stays short.
	const progressInterval = time.Second
	var last client.DrainProgress
	var shownAt time.Time
	err := c.Drain(ctx, node, func(p client.DrainProgress) {
		if p.Note != last.Note || time.Since(shownAt) >= progressInterval {
			warnf("%s", describeProgress(p))
			shownAt = time.Now()
		}
		last = p
	})
	switch {
	case err == nil:
		return sayf("%s %s is drained, and safe to stop for good", last.Role, last.Address)
	case ctx.Err() != nil && last.ID != "":
		return fmt.Errorf("interrupted, but %s goes on draining; run this again to wait, or with --cancel", node)
	}
	return err
}

func describeProgress(p client.DrainProgress) string {
	text := "draining " + p.Role + " " + p.Address
	switch p.Role {
	case "broker":
		text += fmt.Sprintf(": %s left", counted(p.Remaining, "partition"))
	case "bookie":
		text += fmt.Sprintf(": %s left, %s", counted(p.Remaining, "ledger"), humanize.IBytes(uint64(p.RemainingBytes)))
	}
	if p.Note != "" {
		text += "; " + p.Note
	}
	return text
}

func newClusterForget() *cobra.Command {
	cmd := command("forget ADDR|ID", "Declare a dead bookie or metastore node gone for ever",
		"It first lists the messages that only that node holds. They become gaps, and the",
		"node's data directory is refused if it comes back.")
	confirm := confirmFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		dead, err := c.PreviewForget(ctx, args[0])
		if err != nil {
			return err
		}
		if err := showText(losses(dead)); err != nil {
			return err
		}
		if err := confirm(fmt.Sprintf("Forget %s %s for ever?", dead.Role, dead.Address)); err != nil {
			return err
		}
		if err := c.Forget(ctx, dead); err != nil {
			return err
		}
		return sayf("forgot %s %s", dead.Role, dead.Address)
	})
	return cmd
}

type losses client.DeadNode

func (l losses) text(p *page) {
	if len(l.Losses) == 0 {
		p.linef("no messages would be lost with %s %s (id %s)", l.Role, l.Address, l.ID)
		return
	}
	p.linef("at most these offsets would be lost with %s %s (id %s):", l.Role, l.Address, l.ID)
	p.linef("")
	p.row("TOPIC", "PARTITION", "FIRST", "LAST")
	for _, gap := range l.Losses {
		p.row(gap.Topic, gap.Partition, gap.First, gap.Next-1)
	}
	p.linef("")
}

func newClusterBackup() *cobra.Command {
	cmd := command("backup FILE", "Save the cluster's metadata, for serve metastore --restore",
		"A backup holds no messages. If the metastore is down, it holds what the broker last knew.")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		path := args[0]
		if path == "" {
			return usagef("FILE is empty")
		}
		data, stale, err := c.Backup(ctx)
		if err != nil {
			return err
		}
		backup, err := meta.SummarizeBackup(data)
		if err != nil {
			return fmt.Errorf("cannot use what the broker sent: %w", err)
		}
		existing, err := existingBackup(path)
		if err != nil {
			return err
		}
		if stale && existing != nil && existing.Cluster == backup.Cluster && existing.Version > backup.Version {
			return fmt.Errorf("the broker cannot reach the metastore, and %s is newer than what it last knew; "+
				"the file is unchanged", path)
		}
		if err := writeBackup(path, data); err != nil {
			if cause, ok := errors.AsType[*fs.PathError](err); ok {
				err = cause.Err // It names a temporary file.
			}
			return fmt.Errorf("cannot write %s: %w", path, err)
		}
		if stale {
			warnf("warning: the broker cannot reach the metastore, so this is what it last knew")
		}
		return sayf("wrote %s: %s, %s", path, counted(backup.Topics, "topic"), humanize.IBytes(uint64(len(data))))
	})
	return cmd
}

// existingBackup returns the backup that is about to be replaced, if there is one. It refuses a file that holds
// anything else.
func existingBackup(path string) (*meta.BackupSummary, error) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return nil, nil
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	existing, err := meta.SummarizeBackup(data)
	if err != nil {
		return nil, fmt.Errorf("%s exists and is not a backup that this release can read; "+
			"remove it, or name another file", path)
	}
	return existing, nil
}

func writeBackup(path string, data []byte) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if err := userfile.Replace(path, data, userfile.Private); err != nil {
		return err
	}
	return disk.OS{}.SyncDir(filepath.Dir(path))
}
