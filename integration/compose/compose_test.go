//go:build compose

// Package compose tests the cluster that "make up" starts, through the Makefile,
// under a project name, an image name and ports of its own.
package compose

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	topic   = "orders"
	perSide = 2000
)

func TestDataOutlastsScalingAndDown(t *testing.T) {
	d := newDeployment(t)
	d.start("up")
	d.expectSize(3, 2)
	d.start("scale-bookies", "N=5")
	d.start("scale-brokers", "N=3")
	d.expectSize(5, 3)

	d.inContainer("", "topic", "create", topic, "--partitions", "6")
	want := slices.Concat(d.writeFromHost(), d.writeFromContainer())
	slices.Sort(want)

	d.make("down")
	if left := d.containers(); len(left) > 0 {
		t.Fatalf("make down left %v", left)
	}
	d.start("up")
	d.expectSize(5, 3)
	d.expectMessages(want)
	d.expectConfined()

	// Some ledgers have two of their three copies on the bookies that go.
	d.start("scale-bookies", "N=3")
	d.start("scale-brokers", "N=1")
	d.expectSize(3, 1)
	d.expectMessages(want)

	if _, err := d.try("", "make", "scale-bookies", "N=2"); err == nil || !strings.Contains(err.Error(), "replicas") {
		t.Fatalf("scaling below the topic's replicas gave %v", err)
	}
	d.expectSize(3, 1)

	d.make("destroy")
	if left := d.run("", "docker", "volume", "ls", "--quiet", "--filter", "name="+d.project); left != "" {
		t.Errorf("make destroy left %s", left)
	}
}

type deployment struct {
	t *testing.T
	// ctx ends at an interrupt, so that the test fails and cleans up.
	ctx context.Context
	// project names the image too.
	project string
	// brokers holds the published addresses.
	brokers []string
	secrets *secrets.Secrets
}

func newDeployment(t *testing.T) *deployment {
	t.Helper()
	ctx, stop := signal.NotifyContext(t.Context(), os.Interrupt, syscall.SIGTERM)
	d := &deployment{t: t, ctx: ctx, project: "quire-test-" + strings.ToLower(rand.Text()[:8])}
	t.Cleanup(func() {
		defer stop()
		d.ctx = context.WithoutCancel(ctx)
		if t.Failed() {
			for _, id := range d.containers() {
				logs, _ := exec.CommandContext(d.ctx, "docker", "logs", "--tail", "30", id).CombinedOutput()
				t.Logf("%s:\n%s", id, logs)
			}
		}
		d.make("destroy")
		d.run("", "docker", "image", "rm", d.project)
	})
	return d
}

func (d *deployment) try(stdin, program string, args ...string) (string, error) {
	if program == "make" {
		args = append(args, "PROJECT="+d.project, "IMAGE="+d.project, "PORT=0")
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(d.ctx, program, args...)
	cmd.Dir, cmd.Stdin, cmd.Stderr = "../..", strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", cmd, err, out, &stderr)
	}
	return string(out), nil
}

func (d *deployment) run(stdin, program string, args ...string) string {
	d.t.Helper()
	out, err := d.try(stdin, program, args...)
	if err != nil {
		d.t.Fatal(err)
	}
	return out
}

func (d *deployment) make(args ...string) string {
	d.t.Helper()
	return d.run("", "make", args...)
}

// start runs a target that leaves the cluster running, and notes the addresses that it prints.
func (d *deployment) start(args ...string) {
	d.t.Helper()
	out := d.make(args...)
	found := regexp.MustCompile(`export QUIRE_BROKERS=(\S+) QUIRE_TLS_CA=(\S+)`).FindStringSubmatch(out)
	if found == nil {
		d.t.Fatalf("make %v gave no addresses:\n%s", args, out)
	}
	d.brokers = strings.Split(found[1], ",")
	var err error
	d.secrets, err = secrets.Open(filepath.Dir(found[2]))
	d.check(err)
}

func (d *deployment) containers() []string {
	d.t.Helper()
	return strings.Fields(d.run("", "docker", "ps", "--all", "--format", "{{.Names}}",
		"--filter", "label=com.docker.compose.project="+d.project))
}

// inContainer runs the command line as an application's container would.
func (d *deployment) inContainer(stdin string, args ...string) string {
	d.t.Helper()
	return d.run(stdin, "docker", append([]string{
		"run", "--rm", "--interactive", "--network", d.project + "_default", "--dns", "127.0.0.1",
		"--user", fmt.Sprint(os.Getuid()), "--volume", d.secrets.Dir + ":/secrets:ro",
		"--env", "QUIRE_TLS_CA=/secrets/ca.crt", "--env", "QUIRE_TOKEN_FILE=/secrets/admin.token",
		"--env", "QUIRE_BROKERS=broker-1:7650", d.project,
	}, args...)...)
}

// onHost returns a client that knows one published port. The names that brokers
// advertise mean nothing on the host, so it fails them without asking a resolver.
func (d *deployment) onHost() *client.Client {
	d.t.Helper()
	published := d.brokers[len(d.brokers)-1]
	c, err := client.New(d.secrets.Admin(client.Config{
		Brokers: []string{published},
		Dial: func(ctx context.Context, network, addr string) (net.Conn, error) {
			if addr != published {
				return nil, &net.DNSError{Err: "no such host", Name: addr, IsNotFound: true}
			}
			return new(net.Dialer).DialContext(ctx, network, addr)
		},
	}))
	d.check(err)
	d.t.Cleanup(c.Close)
	return c
}

func (d *deployment) check(err error) {
	d.t.Helper()
	testkit.Check(d.t, err)
}

func numbered(prefix string) []string {
	values := make([]string, perSide)
	for i := range values {
		values[i] = fmt.Sprint(prefix, "-", i)
	}
	return values
}

func (d *deployment) writeFromHost() []string {
	d.t.Helper()
	c := d.onHost()
	defer c.Close()
	producer, err := c.NewProducer(d.ctx, topic, client.ProducerConfig{})
	d.check(err)
	values := numbered("host")
	for _, value := range values {
		d.check(producer.SendAsync(d.ctx, client.Message{Key: []byte(value), Value: []byte(value)}, nil))
	}
	d.check(producer.Close(d.ctx))
	return values
}

func (d *deployment) writeFromContainer() []string {
	d.t.Helper()
	values := numbered("container")
	var lines strings.Builder
	for _, value := range values {
		fmt.Fprintf(&lines, "%[1]s=%[1]s\n", value)
	}
	d.inContainer(lines.String(), "produce", topic, "--key-separator", "=")
	return values
}

func (d *deployment) readFromHost() []string {
	d.t.Helper()
	c := d.onHost()
	defer c.Close()
	reader, err := c.NewReader(d.ctx, client.ReaderConfig{Topics: []string{topic}, UntilEnd: true})
	d.check(err)
	var values []string
	for {
		m, err := reader.Next(d.ctx)
		if errors.Is(err, io.EOF) {
			return values
		}
		d.check(err)
		values = append(values, string(m.Value))
	}
}

func (d *deployment) expectMessages(want []string) {
	d.t.Helper()
	for place, got := range map[string][]string{
		"the host":    d.readFromHost(),
		"a container": strings.Fields(d.inContainer("", "consume", topic, "--until-end")),
	} {
		slices.Sort(got)
		if !slices.Equal(got, want) {
			d.t.Fatalf("%s read %d messages, which are not the %d written", place, len(got), len(want))
		}
	}
}

func (d *deployment) expectSize(bookies, brokers int) {
	d.t.Helper()
	c := d.onHost()
	defer c.Close()
	status, err := c.ClusterStatus(d.ctx)
	d.check(err)
	working := func(nodes []client.NodeStatus) int {
		return len(slices.DeleteFunc(slices.Clone(nodes), func(n client.NodeStatus) bool { return !n.Live || n.Draining }))
	}
	if working(status.Metastore) != 3 || working(status.Bookies) != bookies || working(status.Brokers) != brokers {
		d.t.Fatalf("want %d bookies and %d brokers, and the status is %+v", bookies, brokers, status)
	}
	if all := d.containers(); len(all) != 3+bookies+brokers {
		d.t.Fatalf("want %d bookies and %d brokers, and the containers are %v", bookies, brokers, all)
	}
}

// expectConfined checks that no node runs as root or is published beyond loopback.
func (d *deployment) expectConfined() {
	d.t.Helper()
	const format = `{{.Config.User}}{{range .NetworkSettings.Ports}}{{range .}} {{.HostIp}}{{end}}{{end}}`
	out := d.run("", "docker", append([]string{"inspect", "--format", format}, d.containers()...)...)
	for line := range strings.Lines(out) {
		if strings.ReplaceAll(line, " 127.0.0.1", "") != "65532:65532\n" {
			d.t.Errorf("a container's user and published addresses are %q", line)
		}
	}
}
