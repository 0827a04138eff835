package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/cmd/quire/internal/logsummary"
	"github.com/quire-mq/quire/cmd/quire/internal/serve"
	"github.com/quire-mq/quire/cmd/quire/internal/settings"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/node"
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
	dir := "./quire-data"
	var restore string
	var bookieCfg bookie.Config
	var brokerCfg broker.Config
	cmd := command("serve", "Run the all-in-one server, or one role of a cluster")
	dataFlag(cmd, &dir)
	cmd.Flags().Var((*settings.Path)(&restore), "restore",
		"fill the missing metastore directory in --data from a backup `FILE`, or from the one that was moved aside")
	journalFlags(cmd, &bookieCfg)
	brokerFlags(cmd, &brokerCfg)
	s := makeServer(cmd, defaultBroker, defaultBrokerHTTP, "data")
	s.check = func() error { return cmp.Or(checkJournal(bookieCfg), checkBroker(brokerCfg)) }
	s.run = func(ctx context.Context, p serve.Process) error {
		brokerCfg.Listen, brokerCfg.Advertise = s.listen, s.advertise
		if !s.jsonLogs {
			p.OnReady = func(addr string) { printNextSteps(addr, s.tlsDir) }
		}
		return p.AllInOne(ctx, dir, restore, bookieCfg, brokerCfg)
	}
	cmd.Args = knownSubcommand
	cmd.AddCommand(newServeMetastore(), newServeBookie(), newServeBroker())
	return cmd
}

func printNextSteps(addr, tlsDir string) {
	var flags string
	if addr != defaultBroker {
		flags = " --brokers " + addr
	}
	if tlsDir != "" {
		flags += " --tls-ca " + filepath.Join(tlsDir, trust.CAFile)
		flags += " --token-file " + filepath.Join(tlsDir, "..", trust.AdminTokenFile)
	}
	fmt.Fprintf(os.Stderr, `
Quire is ready on %[1]s. In another terminal, try:

  %[2]s topic create greetings%[3]s
  echo hello | %[2]s produce greetings%[3]s
  %[2]s consume greetings --until-end%[3]s

`, addr, os.Args[0], flags)
}

func newServeMetastore() *cobra.Command {
	cfg := metastore.Config{Peers: map[string]string{}}
	cmd := command("metastore --data DIR --id ID (--peers ID=ADDR,... | --join ADDR,... | --restore FILE)",
		"Run a metastore node, which keeps the cluster's metadata")
	cmd.Example = `  quire serve metastore --data m1 --id a --peers a=127.0.0.1:7652
  quire serve metastore --data m2 --id b --join 127.0.0.1:7652 --listen 127.0.0.1:7653 --http 127.0.0.1:7683`
	flags := cmd.Flags()
	dataFlag(cmd, &cfg.Dir)
	flags.Var(nameValue{&cfg.ID, "metastore node"}, "id", "this node's `ID` among its peers")
	flags.Var(settings.Peers(cfg.Peers), "peers", "every metastore node's Thrift address, this one's included")
	flags.Var((*settings.Addresses)(&cfg.Join), "join",
		"join the running metastore that has a node at one of these addresses")
	flags.Var((*settings.Path)(&cfg.Restore), "restore",
		"fill an empty --data from a backup `FILE`, or a stopped node's directory, as a metastore of one")
	flags.Var(positiveDuration(&cfg.RepairGrace), "repair-grace",
		"how long a bookie may be down before its copies are made again (default 1m)")
	s := makeServer(cmd, "", defaultMetastoreHTTP, "data")
	flags.Lookup("listen").Usage += " (default: this node's in --peers, else " + defaultMetastore + ")"
	s.check = func() error {
		own := cfg.Peers[cfg.ID]
		s.listen = cmp.Or(s.listen, own, defaultMetastore)
		s.advertise = cmp.Or(s.advertise, own)
		return checkMembership(cfg)
	}
	s.run = func(ctx context.Context, p serve.Process) error {
		cfg.Listen, cfg.Advertise = s.listen, s.advertise
		return p.Metastore(ctx, cfg)
	}
	return cmd
}

// checkMembership requires one way of finding the other nodes. With none, a node that has lost its directory would
// quietly begin another cluster.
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

// checkPeers repeats checks of the metastore, so that such a mistake exits as bad usage and not as a failure.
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
	cmd := command("bookie --data DIR --metastore ADDR,...", "Run a bookie, which stores messages")
	dataFlag(cmd, &cfg.Dir)
	cmd.Flags().StringVar(&cfg.Rack, "rack", "",
		"replicas spread across racks; this one's `NAME` (default: the host name)")
	metastoreFlag(cmd, &cfg.Metastore)
	journalFlags(cmd, &cfg)
	cmd.Flags().Var(positiveSize(&cfg.RepairRate), "repair-rate",
		"the most to copy a second for repair, draining and rebalancing (default 32MiB)")
	s := makeServer(cmd, defaultBookie, defaultBookieHTTP, "data", "metastore")
	s.check = func() error { return checkJournal(cfg) }
	s.run = func(ctx context.Context, p serve.Process) error {
		cfg.Listen, cfg.Advertise = s.listen, s.advertise
		return p.Bookie(ctx, cfg)
	}
	return cmd
}

func newServeBroker() *cobra.Command {
	var cfg broker.Config
	cmd := command("broker --metastore ADDR,...", "Run a broker, which serves clients and stores nothing")
	metastoreFlag(cmd, &cfg.Metastore)
	brokerFlags(cmd, &cfg)
	s := makeServer(cmd, defaultBroker, defaultBrokerHTTP, "metastore")
	s.check = func() error { return checkBroker(cfg) }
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
	cmd.Flags().Var((*units.Size)(&cfg.SegmentSize), "segment-size",
		"the size of each journal file, from 1MiB to 1GiB (default 64MiB)")
	cmd.Flags().Var(positiveSize(&cfg.MaxDisk), "max-disk",
		"turn read-only as the stored data nears this size (default: the whole disk)")
	cmd.Flags().Var(positiveDuration(&cfg.ScrubInterval), "scrub-interval",
		"how often to read everything stored, in search of damage (default 1d)")
}

func checkJournal(cfg bookie.Config) error {
	if cfg.SegmentSize != 0 && (cfg.SegmentSize < minSegmentSize || cfg.SegmentSize > maxSegmentSize) {
		return fmt.Errorf("--segment-size must be from %s to %s", units.Size(minSegmentSize), units.Size(maxSegmentSize))
	}
	return nil
}

func brokerFlags(cmd *cobra.Command, cfg *broker.Config) {
	cmd.Flags().Var((*units.Size)(&cfg.LedgerSize), "ledger-size",
		"roll a partition's ledger at this size (default 128MiB)")
	cmd.Flags().Var((*units.Duration)(&cfg.LedgerAge), "ledger-age",
		"roll a ledger at most this long after its first message (default an eighth of the retention)")
	cmd.Flags().Var((*units.Duration)(&cfg.RecoveryWait), "recovery-wait",
		"after bookies crash, wait only this long for one that is still down, then go on with a gap (default no limit)")
	cmd.Flags().IntVar(&cfg.MaxConnections, "max-connections", broker.DefaultMaxConnections,
		"serve `N` connections, and refuse more")
	cmd.Flags().StringVar(&cfg.KafkaAdvertise, "kafka-advertise", "",
		"the `ADDR` given to Kafka clients, if not --advertise; brokers behind one load balancer share one")
	cmd.Flags().BoolVar(&cfg.AutoCreateTopics, "auto-create-topics", false,
		"create a missing topic when a Kafka client asks for it")
}

func checkBroker(cfg broker.Config) error {
	if cfg.KafkaAdvertise == "" {
		return nil
	}
	if err := node.CheckAddress(cfg.KafkaAdvertise); err != nil {
		return fmt.Errorf("--kafka-advertise: %w", err)
	}
	return nil
}

// serverOptions are what the serve commands share: their common flags, and how settings are gathered and checked.
type serverOptions struct {
	listen, advertise, http, config, tlsDir string
	insecure                                bool
	level                                   slog.Level
	jsonLogs                                bool

	required []string
	// check, if set, checks a role's own settings, and may fill in defaults.
	check func() error
	run   func(context.Context, serve.Process) error
}

// makeServer makes cmd a server with the given default addresses, which cannot start without the required flags.
func makeServer(cmd *cobra.Command, listen, http string, required ...string) *serverOptions {
	s := &serverOptions{required: required}
	flags := cmd.Flags()
	flags.StringVar(&s.listen, "listen", listen, "serve Thrift, and on a broker Kafka's protocol too, on `ADDR`")
	flags.StringVar(&s.advertise, "advertise", "", "the `ADDR` by which others reach this node, if not --listen")
	flags.StringVar(&s.http, "http", http, "serve /healthz, /readyz, /metrics and a broker's console on `ADDR`")
	flags.Var((*settings.Path)(&s.config), "config", "read settings from a YAML `FILE`, with keys named as these flags")
	flags.Var((*settings.Path)(&s.tlsDir), "tls-dir",
		"use TLS and tokens, with the node's `DIR` that 'quire security init' makes")
	flags.BoolVar(&s.insecure, "insecure", false,
		"allow listening beyond loopback, with no encryption or authentication")
	choiceFlag(cmd, &s.level, "log-level", map[string]slog.Level{
		"debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "error": slog.LevelError,
	}, "the least severe level to log")
	choiceFlag(cmd, &s.jsonLogs, "log-format", map[string]bool{"text": false, "json": true}, "how to write the log")

	cmd.Long = cmd.Short + ".\n\nEach flag has a variable, such as QUIRE_LOG_LEVEL for --log-level. A flag beats its\n" +
		"variable, which beats the --config file."
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := s.loadSettings(cmd.Flags()); err != nil {
			return usageError{err}
		}
		options := &slog.HandlerOptions{Level: s.level}
		var handler slog.Handler = slog.NewTextHandler(os.Stderr, options)
		if s.jsonLogs {
			handler = slog.NewJSONHandler(os.Stderr, options)
		}
		if s.level > slog.LevelDebug {
			summarised := logsummary.New(handler)
			defer summarised.Flush()
			handler = summarised
		}
		return s.run(cmd.Context(), serve.Process{HTTP: s.http, TLSDir: s.tlsDir, Logger: slog.New(handler)})
	}
	return s
}

// loadSettings gathers the settings from every source, and checks them.
func (s *serverOptions) loadSettings(flags *pflag.FlagSet) error {
	if err := settings.FromEnv(flagsExcept(flags, "help")); err != nil {
		return err
	}
	if s.config != "" {
		if err := settings.FromFile(flagsExcept(flags, "help", "config"), s.config); err != nil {
			return err
		}
	}
	for _, name := range s.required {
		switch flag := flags.Lookup(name); {
		case flag.Value.String() != "":
		case flag.Changed:
			return fmt.Errorf("--%s cannot be empty", name)
		default:
			return fmt.Errorf("--%s is required", name)
		}
	}
	if s.check != nil {
		if err := s.check(); err != nil {
			return err
		}
	}
	if s.advertise != "" {
		s.advertise = node.BracketIPv6(s.advertise, s.listen)
		if err := node.CheckAddress(s.advertise); err != nil {
			return fmt.Errorf("--advertise: %w", err)
		}
	}
	switch {
	case flags.Changed("tls-dir") && s.tlsDir == "":
		return errors.New("--tls-dir cannot be empty")
	case s.tlsDir != "" && s.insecure:
		return errors.New("give --tls-dir or --insecure, not both")
	}
	anywhere := s.insecure || s.tlsDir != ""
	if err := checkListen("--listen", s.listen, anywhere); err != nil {
		return err
	}
	return checkListen("--http", s.http, anywhere)
}

// checkListen keeps a server from being exposed by accident. It looks up no names, since what one means can change
// before it is used.
func checkListen(flag, addr string, anywhere bool) error {
	host, port, err := net.SplitHostPort(addr)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return fmt.Errorf("%s: address %q is not HOST:PORT", flag, addr)
	}
	ip, _ := netip.ParseAddr(host)
	if !anywhere && !ip.IsLoopback() && !strings.EqualFold(host, "localhost") {
		return fmt.Errorf("%s %s is beyond loopback, where anyone who reaches it has full access; "+
			"give --tls-dir (see 'quire security init'), or else --insecure", flag, addr)
	}
	return nil
}
