package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/settings"
	"github.com/quire-mq/quire/internal/trust"
	"github.com/quire-mq/quire/internal/units"
	"github.com/quire-mq/quire/internal/userfile"
)

const (
	// lookupTimeout bounds a look-up that only improves a message or a completion.
	lookupTimeout = time.Second
	// noticeDelay is how long a command stays silent while it reaches no broker.
	noticeDelay = 2 * time.Second
	// A command whose timeout is within shortTimeout will soon say why it failed, and so does not say that it is
	// waiting.
	shortTimeout = 5 * time.Second
	// tokenFileBytes is far more than a token takes.
	tokenFileBytes = 4 << 10
)

// A connection is how a client command reaches the cluster.
type connection struct {
	// Client and dialer are set while the command runs.
	*client.Client
	dialer *dialer
	// flags are those that every client command takes, and its only ones with environment variables.
	flags         *pflag.FlagSet
	brokers       settings.Addresses
	timeoutFlag   units.Duration
	ca, tokenFile settings.Path
}

// connect makes cmd a client command that calls run. It adds the flags for reaching a cluster, and completes the
// arguments that name topics, groups and queues.
func connect(cmd *cobra.Command, run func(ctx context.Context, c *connection, args []string) error) *connection {
	c := &connection{flags: pflag.NewFlagSet("", pflag.ContinueOnError), timeoutFlag: units.Duration(30 * time.Second)}
	c.flags.Var(&c.brokers, "brokers",
		"any of the cluster's brokers, also set by QUIRE_BROKERS (default "+defaultBroker+")")
	c.flags.Var(&c.timeoutFlag, "timeout",
		"the longest to go without the cluster, or 0 for ever; also set by QUIRE_TIMEOUT")
	c.flags.Var(&c.ca, "tls-ca", "a secure cluster's ca.crt; also set by QUIRE_TLS_CA")
	c.flags.Var(&c.tokenFile, "token-file", "a file that holds a token for it; also set by QUIRE_TOKEN_FILE")
	cmd.Flags().AddFlagSet(c.flags)

	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		return c.complete(argName(cmd, len(args)))(cmd, args, prefix)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := c.open(); err != nil {
			return usageError{err}
		}
		defer c.close()
		return c.suggestCredentials(run(cmd.Context(), c, args))
	}
	return c
}

func (c *connection) open() (err error) {
	if err := settings.FromEnv(c.flags); err != nil {
		return err
	}
	c.dialer = newDialer(c.timeout())
	cfg := c.config()
	if err := c.loadCredentials(&cfg); err != nil {
		return err
	}
	c.Client, err = client.New(cfg)
	return err
}

// config passes on only a timeout that the user gave. The client's own default is as long, and does not apply to what
// is meant to run for ever.
func (c *connection) config() client.Config {
	cfg := client.Config{Brokers: c.brokers, Dial: c.dialer.dial}
	if c.flags.Changed("timeout") {
		cfg.Timeout = c.timeout()
	}
	return cfg
}

func (c *connection) close() {
	c.dialer.mute()
	c.Close()
}

func (c *connection) timeout() time.Duration {
	if c.timeoutFlag == 0 {
		return client.Forever
	}
	return time.Duration(c.timeoutFlag)
}

// explainWait tells the user why a command is not getting on, which would otherwise look like a quiet topic. Until a
// broker has been reached, that is the dialer's job.
func (c *connection) explainWait(reason error) {
	if c.timeout() > shortTimeout && c.dialer.isMuted() {
		warnf("waiting: %v", reason)
	}
}

func (c *connection) loadCredentials(cfg *client.Config) error {
	if c.ca == "" {
		if c.tokenFile != "" {
			return errors.New("--token-file needs --tls-ca, since a token is sent only over TLS")
		}
		return nil
	}
	roots, err := trust.Roots(string(c.ca))
	if err != nil {
		return fmt.Errorf("--tls-ca: %w", err)
	}
	cfg.TLS = &tls.Config{RootCAs: roots}
	if c.tokenFile == "" {
		return nil
	}
	text, err := userfile.ReadText(string(c.tokenFile), tokenFileBytes)
	switch words := strings.Fields(text); {
	case err != nil:
		err = errors.Unwrap(err) // This leaves out the path, which may be the token itself.
	case len(words) == 0:
		err = errors.New("it is empty")
	case len(words) > 1:
		err = errors.New("it holds more than a token")
	default:
		cfg.Token = words[0]
		return nil
	}
	return fmt.Errorf("cannot read --token-file: %w", err)
}

// suggestCredentials adds, to an error that a missing or wrong flag has caused, the flag to give.
func (c *connection) suggestCredentials(err error) error {
	switch {
	case errors.Is(err, client.ErrTLS) && c.ca == "":
		return fmt.Errorf("%w, with --tls-ca and --token-file", err)
	case errors.Is(err, client.ErrTLS):
		return fmt.Errorf("%w; check --tls-ca", err)
	case errors.Is(err, client.ErrUnauthenticated) && c.tokenFile == "":
		return fmt.Errorf("%w; give --token-file", err)
	}
	return err
}

// suggestTopic adds, to the error of a missing topic, the command to create it. It returns any other error as it is.
func (c *connection) suggestTopic(ctx context.Context, err error, topics ...string) error {
	if !errors.Is(err, client.ErrTopicNotFound) {
		return err
	}
	missing := topics[0]
	if len(topics) > 1 {
		existing := c.existingNames(ctx, "TOPIC")
		i := slices.IndexFunc(topics, func(name string) bool { return !slices.Contains(existing, name) })
		missing = topics[max(0, i)]
	}
	return c.suggest(err, "quire topic create "+missing)
}

// suggestQueue is like suggestTopic, for a missing queue.
func (c *connection) suggestQueue(err error, queue string) error {
	if !errors.Is(err, client.ErrQueueNotFound) {
		return err
	}
	return c.suggest(err, "quire queue create "+queue+" --topic TOPIC")
}

// suggest adds to an error the command that creates what is missing.
func (c *connection) suggest(err error, command string) error {
	return fmt.Errorf("%w; create it with: %s", err, c.withFlags(command))
}

// withFlags adds to a command the flags that reach this cluster.
func (c *connection) withFlags(command string) string {
	if len(c.brokers) > 0 {
		command += " --brokers " + c.brokers.String()
	}
	if c.ca != "" {
		command += fmt.Sprintf(" --tls-ca %s --token-file %s", c.ca, c.tokenFile)
	}
	return command
}

// complete returns the completion of an argument or a flag's value, by its name in a usage line.
func (c *connection) complete(argName string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, prefix string) (names []string, _ cobra.ShellCompDirective) {
		if argName == "FILE" {
			return nil, cobra.ShellCompDirectiveDefault
		}
		if c.open() == nil {
			defer c.close()
			names = c.existingNames(cmd.Context(), argName)
		}
		names = slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, prefix) })
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

// existingNames returns the names of the topics, groups or queues, or none if they are slow to come.
func (c *connection) existingNames(ctx context.Context, argName string) []string {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	switch argName {
	case "TOPIC":
		topics, _ := c.ListTopics(ctx)
		return convert(topics, func(t client.Topic) string { return t.Name })
	case "GROUP":
		groups, _ := c.ListGroups(ctx)
		return convert(groups, func(g client.Group) string { return g.Name })
	case "QUEUE":
		queues, _ := c.ListQueues(ctx)
		return convert(queues, func(q client.Queue) string { return q.Name })
	}
	return nil
}

// A dialer opens a command's connections, and tells the user if the first is slow to come. Otherwise a server that is
// not running looks like a hang.
type dialer struct {
	timeout time.Duration

	mu     sync.Mutex
	notice *time.Timer
	muted  bool
	// failures says why each address tried has not been reached.
	failures map[string]string
}

func newDialer(timeout time.Duration) *dialer {
	return &dialer{timeout: timeout, muted: timeout <= shortTimeout, failures: make(map[string]string)}
}

func (d *dialer) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	d.noteAttempt(addr)
	conn, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err == nil {
		d.mute()
	} else {
		d.noteFailure(addr, err)
	}
	return conn, err
}

// noteAttempt starts the clock at the first attempt, since a command may first wait for its user.
func (d *dialer) noteAttempt(addr string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failures[addr] == "" {
		d.failures[addr] = "no answer"
	}
	if d.notice == nil {
		d.notice = time.AfterFunc(noticeDelay, d.printNotice)
	}
}

func (d *dialer) noteFailure(addr string, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		d.failures[addr] = errno.Error()
	} else if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		d.failures[addr] = lookup.Err
	}
}

// mute ensures that nothing is printed once it has returned.
func (d *dialer) mute() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.muted = true
	if d.notice != nil {
		d.notice.Stop()
	}
}

func (d *dialer) isMuted() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.muted
}

func (d *dialer) printNotice() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.muted {
		return
	}
	addrs := slices.Sorted(maps.Keys(d.failures))
	tried := convert(addrs, func(addr string) string { return addr + " (" + d.failures[addr] + ")" })
	limit := ""
	if d.timeout != client.Forever {
		limit = ", for up to " + units.Duration(d.timeout).String()
	}
	warnf("cannot reach a broker at %s; still trying%s", oneOf(tried), limit)
}
