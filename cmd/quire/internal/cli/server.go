package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/cmd/quire/internal/serve"
	"github.com/quire-mq/quire/cmd/quire/internal/settings"
	"github.com/quire-mq/quire/internal/node"
)

// A server is what the serve commands share: their common flags, and how
// settings are gathered and checked.
type server struct {
	listen, advertise, http, config, tlsDir string
	insecure                                bool
	level                                   slog.Level
	jsonLogs                                bool

	required []string
	// check, if set, vets a role's own settings, and may fill in defaults.
	check func() error
	run   func(context.Context, serve.Process) error
}

// newServer makes cmd a server with the given default addresses, which cannot
// start without the required flags.
func newServer(cmd *cobra.Command, listen, http string, required ...string) *server {
	s := &server{required: required}
	flags := cmd.Flags()
	flags.StringVar(&s.listen, "listen", listen, "serve Thrift on `ADDR`")
	flags.StringVar(&s.advertise, "advertise", "", "the `ADDR` by which others reach this node, if not --listen")
	flags.StringVar(&s.http, "http", http, "serve /healthz, /readyz, /metrics and a broker's console on `ADDR`")
	flags.Var((*settings.Path)(&s.config), "config", "read settings from a YAML `FILE`, with keys named as these flags")
	flags.Var((*settings.Path)(&s.tlsDir), "tls-dir", "use TLS and tokens, with the node's `DIR` that 'quire security init' makes")
	flags.BoolVar(&s.insecure, "insecure", false, "allow listening beyond loopback, with no encryption or authentication")
	choiceFlag(cmd, &s.level, "log-level", map[string]slog.Level{
		"debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "error": slog.LevelError,
	}, "the least severe level to log")
	choiceFlag(cmd, &s.jsonLogs, "log-format", map[string]bool{"text": false, "json": true}, "how to write the log")

	cmd.Long = cmd.Short + ".\n\nEach flag has a variable, such as QUIRE_LOG_LEVEL for --log-level. A flag beats its\nvariable, which beats the --config file."
	cmd.Args, cmd.ValidArgsFunction = takes(), cobra.NoFileCompletions
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := s.settle(cmd.Flags()); err != nil {
			return usageError{err}
		}
		options := &slog.HandlerOptions{Level: s.level}
		logger := slog.New(slog.NewTextHandler(os.Stderr, options))
		if s.jsonLogs {
			logger = slog.New(slog.NewJSONHandler(os.Stderr, options))
		}
		return s.run(cmd.Context(), serve.Process{HTTP: s.http, TLSDir: s.tlsDir, Logger: logger})
	}
	return s
}

// settle gathers the settings from every source, and checks them.
func (s *server) settle(flags *pflag.FlagSet) error {
	if err := settings.FromEnv(without(flags, "help")); err != nil {
		return err
	}
	if s.config != "" {
		if err := settings.FromFile(without(flags, "help", "config"), s.config); err != nil {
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

// without returns the flags other than those named.
func without(flags *pflag.FlagSet, names ...string) *pflag.FlagSet {
	rest := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.VisitAll(func(flag *pflag.Flag) {
		if !slices.Contains(names, flag.Name) {
			rest.AddFlag(flag)
		}
	})
	return rest
}

// checkListen keeps a server from being exposed by accident. It looks up no
// names, since what one means can change before it is used.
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
