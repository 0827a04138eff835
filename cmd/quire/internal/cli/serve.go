package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/cmd/quire/internal/serve"
	"github.com/quire-mq/quire/cmd/quire/internal/settings"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/trust"
	"github.com/quire-mq/quire/internal/units"
	"github.com/quire-mq/quire/metastore"
)

const (
	defaultBroker        = "127.0.0.1:7650"
	defaultBrokerHTTP    = "127.0.0.1:7680"
	defaultBookie        = "127.0.0.1:7651"
	defaultBookieHTTP    = "127.0.0.1:7681"
	defaultMetastore     = "127.0.0.1:7652"
	defaultMetastoreHTTP = "127.0.0.1:7682"

	minSegmentSize = 1 << 20
	maxSegmentSize = 1 << 30
)

func newServe() *cobra.Command {
	var (
		dir     = "./quire-data"
		restore string
		store   bookie.Config
		front   broker.Config
	)
	cmd := &cobra.Command{Use: "serve", Short: "Run the all-in-one server, or one role of a cluster"}
	dataFlag(cmd, &dir)
	cmd.Flags().Var((*settings.Path)(&restore), "restore",
		"fill the missing metastore directory in --data from a backup `FILE`, or from the one that was moved aside")
	journalFlags(cmd, &store)
	brokerFlags(cmd, &front)
	s := newServer(cmd, defaultBroker, defaultBrokerHTTP, "data")
	s.check = func() error { return checkJournal(store) }
	s.run = func(ctx context.Context, p serve.Process) error {
		front.Listen, front.Advertise = s.listen, s.advertise
		if !s.jsonLogs {
			p.OnReady = func(addr string) { printNextSteps(addr, s.tlsDir) }
		}
		return p.AllInOne(ctx, dir, restore, store, front)
	}
	cmd.Args = knownSubcommand
	cmd.AddCommand(newServeMetastore(), newServeBookie(), newServeBroker())
	return cmd
}

func printNextSteps(addr, tlsDir string) {
	quire, brokers := os.Args[0], ""
	if addr != defaultBroker {
		brokers = " --brokers " + addr
	}
	if tlsDir != "" {
		brokers += " --tls-ca " + filepath.Join(tlsDir, trust.CAFile) + " --token-file " + filepath.Join(tlsDir, "..", trust.AdminTokenFile)
	}
	fmt.Fprintf(os.Stderr, `
Quire is ready on %[1]s. In another terminal, try:

  %[2]s topic create greetings%[3]s
  echo hello | %[2]s produce greetings%[3]s
  %[2]s consume greetings --until-end%[3]s

`, addr, quire, brokers)
}

func newServeMetastore() *cobra.Command {
	cfg := metastore.Config{Peers: map[string]string{}}
	cmd := &cobra.Command{
		Use:   "metastore --data DIR --id ID (--peers ID=ADDR,... | --join ADDR,... | --restore FILE)",
		Short: "Run a metastore node, which keeps the cluster's metadata",
		Example: `  quire serve metastore --data m1 --id a --peers a=127.0.0.1:7652
  quire serve metastore --data m2 --id b --join 127.0.0.1:7652 --listen 127.0.0.1:7653 --http 127.0.0.1:7683`,
	}
	flags := cmd.Flags()
	dataFlag(cmd, &cfg.Dir)
	flags.Var(name{&cfg.ID, "metastore node"}, "id", "this node's `ID` among its peers")
	flags.Var(settings.Peers(cfg.Peers), "peers", "every metastore node's Thrift address, this one's included")
	flags.Var((*settings.Addresses)(&cfg.Join), "join", "join the running metastore that has a node at one of these addresses")
	flags.Var((*settings.Path)(&cfg.Restore), "restore", "fill an empty --data from a backup `FILE`, or a stopped node's directory, as a metastore of one")
	flags.Var(positive{(*units.Duration)(&cfg.RepairGrace)}, "repair-grace", "how long a bookie may be down before its copies are made again (default 1m)")
	s := newServer(cmd, "", defaultMetastoreHTTP, "data")
	flags.Lookup("listen").Usage += " (default: this node's in --peers, else " + defaultMetastore + ")"
	s.check = func() error {
		own := cfg.Peers[cfg.ID]
		s.listen, s.advertise = cmp.Or(s.listen, own, defaultMetastore), cmp.Or(s.advertise, own)
		return checkMembership(cfg)
	}
	s.run = func(ctx context.Context, p serve.Process) error {
		cfg.Listen, cfg.Advertise = s.listen, s.advertise
		return p.Metastore(ctx, cfg)
	}
	return cmd
}

// checkMembership requires one way of finding the other nodes. With none, a node
// that has lost its directory would quietly begin another cluster.
func checkMembership(cfg metastore.Config) error {
	peers, join, restore := len(cfg.Peers) > 0, len(cfg.Join) > 0, cfg.Restore != ""
	switch {
	case !peers && !join && !restore:
		return errors.New("give --peers to begin a metastore, --join to add to one, or --restore")
	case peers && join:
		return errors.New("give --peers or --join, not both")
	case restore && (join || len(cfg.Peers) > 1):
		return errors.New("--restore makes a metastore of one node; start the others afterwards, with --join")
	case cfg.ID == "" && (peers || join):
		return errors.New("--id is required")
	case peers && cfg.Peers[cfg.ID] == "":
		return fmt.Errorf("--id %s is not among --peers %s", cfg.ID, settings.Peers(cfg.Peers))
	case peers:
		return checkPeers(cfg.Peers)
	}
	return nil
}

// checkPeers finds, as bad usage, what the metastore would refuse as a failure.
func checkPeers(peers map[string]string) error {
	if n := len(peers); n != 1 && n != 3 && n != 5 {
		return fmt.Errorf("--peers lists %d nodes, but a metastore has 1, 3 or 5", n)
	}
	at := make(map[string]string)
	for _, id := range slices.Sorted(maps.Keys(peers)) {
		if err := limits.CheckName("metastore node", id); err != nil {
			return fmt.Errorf("--peers: %w", err)
		}
		if other, taken := at[peers[id]]; taken {
			return fmt.Errorf("--peers gives %s and %s the same address, %s", other, id, peers[id])
		}
		at[peers[id]] = id
	}
	return nil
}

func newServeBookie() *cobra.Command {
	var cfg bookie.Config
	cmd := &cobra.Command{Use: "bookie --data DIR --metastore ADDR,...", Short: "Run a bookie, which stores messages"}
	dataFlag(cmd, &cfg.Dir)
	cmd.Flags().StringVar(&cfg.Rack, "rack", "", "replicas spread across racks; this one's `NAME` (default: the host name)")
	metastoreFlag(cmd, &cfg.Metastore)
	journalFlags(cmd, &cfg)
	cmd.Flags().Var(positive{(*units.Size)(&cfg.RepairRate)}, "repair-rate", "the most to copy a second for repair, draining and rebalancing (default 32MiB)")
	s := newServer(cmd, defaultBookie, defaultBookieHTTP, "data", "metastore")
	s.check = func() error { return checkJournal(cfg) }
	s.run = func(ctx context.Context, p serve.Process) error {
		cfg.Listen, cfg.Advertise = s.listen, s.advertise
		return p.Bookie(ctx, cfg)
	}
	return cmd
}

func newServeBroker() *cobra.Command {
	var cfg broker.Config
	cmd := &cobra.Command{Use: "broker --metastore ADDR,...", Short: "Run a broker, which serves clients and stores nothing"}
	metastoreFlag(cmd, &cfg.Metastore)
	brokerFlags(cmd, &cfg)
	s := newServer(cmd, defaultBroker, defaultBrokerHTTP, "metastore")
	s.run = func(ctx context.Context, p serve.Process) error {
		cfg.Listen, cfg.Advertise = s.listen, s.advertise
		return p.Broker(ctx, cfg)
	}
	return cmd
}

func dataFlag(cmd *cobra.Command, dir *string) {
	cmd.Flags().Var((*settings.Path)(dir), "data", "keep the data in `DIR`")
}

func metastoreFlag(cmd *cobra.Command, addrs *[]string) {
	cmd.Flags().Var((*settings.Addresses)(addrs), "metastore", "the metastore nodes' addresses")
}

func journalFlags(cmd *cobra.Command, cfg *bookie.Config) {
	cmd.Flags().Var((*units.Size)(&cfg.SegmentSize), "segment-size", "the size of each journal file, from 1MiB to 1GiB (default 64MiB)")
	cmd.Flags().Var(positive{(*units.Size)(&cfg.MaxDisk)}, "max-disk", "turn read-only as the stored data nears this size (default: the whole disk)")
	cmd.Flags().Var(positive{(*units.Duration)(&cfg.ScrubInterval)}, "scrub-interval", "how often to read everything stored, in search of damage (default 1d)")
}

func checkJournal(cfg bookie.Config) error {
	if cfg.SegmentSize != 0 && (cfg.SegmentSize < minSegmentSize || cfg.SegmentSize > maxSegmentSize) {
		return fmt.Errorf("--segment-size must be from %s to %s", units.Size(minSegmentSize), units.Size(maxSegmentSize))
	}
	return nil
}

func brokerFlags(cmd *cobra.Command, cfg *broker.Config) {
	cmd.Flags().Var((*units.Size)(&cfg.LedgerSize), "ledger-size", "roll a partition's ledger at this size (default 128MiB)")
	cmd.Flags().Var((*units.Duration)(&cfg.LedgerAge), "ledger-age", "roll a partition's ledger this long after its first message (default 1h)")
	cmd.Flags().Var((*units.Duration)(&cfg.RecoveryWait), "recovery-wait",
		"after bookies crash, wait this long for one that is still down, then go on with a gap (default 30s)")
	cmd.Flags().IntVar(&cfg.MaxConnections, "max-connections", netserve.DefaultConnections,
		"serve `N` connections, and refuse more")
}
