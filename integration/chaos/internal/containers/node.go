package containers

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
)

const (
	thriftPort = 7650
	httpPort   = 7680
	// user is the image's.
	user = 65532
)

// A node is one container, which lasts through every restart.
type node struct {
	nemesis.Node
	ip        netip.Addr
	container string
	// dir is /node in the container. It holds the settings, and the data directory.
	dir string
	// netns is the path of its network namespace, and is empty while it is stopped.
	netns string
	wipes int
	// restoring says that it is to start from the backup in dir.
	restoring bool
	removed   bool
}

func (n *node) data() string { return filepath.Join(n.dir, "data") }

// newNode gives a new node a name and an address that no other has had.
func (c *Cluster) newNode(role nemesis.Role) *node {
	ip, number := c.gateway.Next(), 1
	for _, other := range c.nodes {
		ip = other.ip.Next()
		if other.Role == role {
			number++
		}
	}
	name := fmt.Sprint(role, "-", number)
	n := &node{
		Node: nemesis.Node{Name: name, Role: role, Addr: netip.AddrPortFrom(ip, thriftPort).String()},
		ip:   ip, container: c.name + "-" + name, dir: filepath.Join(c.dir, name),
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.nodes = append(c.nodes, n)
	return n
}

// launch makes a node's disk and container, and starts it.
func (c *Cluster) launch(ctx context.Context, n *node) error {
	if err := c.createDisk(ctx, n); err != nil {
		return err
	}
	if err := errors.Join(c.configure(n), n.writeFile(machineFile, make([]byte, machineSize))); err != nil {
		return err
	}
	if _, err := docker(ctx, "create", "--name", n.container, "--label", label+"="+c.name,
		"--hostname", n.Name, "--network", c.name, "--ip", n.ip.String(), "--no-healthcheck",
		"--read-only", "--cap-drop", "ALL", "--log-driver", "json-file", "--volume", n.dir+":/node",
		"--volume", c.secrets.NodeDir()+":/tls:ro", "--env", "QUIRE_DATA=/node/data",
		c.image, "serve", string(n.Role), "--config", "/node/settings.yaml", "--tls-dir", "/tls",
		"--listen", n.Addr, "--http", netip.AddrPortFrom(n.ip, httpPort).String(),
	); err != nil {
		return err
	}
	return c.start(ctx, n)
}

// configure writes the settings that may differ from one start to the next. Sizes
// and intervals are small, so that rolls, repair and reclamation never stop.
func (c *Cluster) configure(n *node) error {
	metastore := strings.Join(c.addrs(nemesis.Metastore), ",")
	var settings []string
	switch {
	case n.Role == nemesis.Broker:
		settings = []string{"metastore: " + metastore, "ledger-size: 256KiB", "ledger-age: 5s"}
	case n.Role == nemesis.Bookie:
		settings = []string{"metastore: " + metastore, "segment-size: 1MiB", "scrub-interval: 2s"}
	case n.restoring:
		settings = []string{"repair-grace: 3s", fmt.Sprintf("id: %s-%d", n.Name, n.wipes), "restore: /node/" + backupFile}
	case n.wipes > 0:
		settings = []string{"repair-grace: 3s", fmt.Sprintf("id: %s-%d", n.Name, n.wipes), "join: " + metastore}
	default:
		settings = []string{"repair-grace: 3s", "id: " + n.Name, "peers:"}
		for _, peer := range c.nodes {
			if peer.Role == nemesis.Metastore {
				settings = append(settings, "  "+peer.Name+": "+peer.Addr)
			}
		}
	}
	return n.writeFile("settings.yaml", []byte(strings.Join(settings, "\n")))
}

// writeFile puts a file beside the node's data directory.
func (n *node) writeFile(name string, data []byte) error {
	path := filepath.Join(n.dir, name)
	return errors.Join(os.WriteFile(path, data, 0o600), os.Chown(path, user, user))
}

// start starts a stopped node, under the network faults that are in force.
func (c *Cluster) start(ctx context.Context, n *node) error {
	if _, err := docker(ctx, "start", n.container); err != nil {
		return err
	}
	s, err := n.inspect(ctx)
	if err != nil {
		return err
	}
	if !s.State.Running {
		return fmt.Errorf("%s did not start: it is %s", n.Name, s)
	}
	n.netns = s.NetworkSettings.SandboxKey
	for _, f := range c.filters {
		if err := f.install(ctx, n); err != nil {
			return err
		}
	}
	return nil
}

func (n *node) kill(ctx context.Context) error {
	n.netns = ""
	if _, err := docker(ctx, "kill", n.container); err != nil {
		return err
	}
	_, err := docker(ctx, "wait", n.container)
	return err
}

// terminate stops a node with SIGTERM, which must end in a clean exit whatever else is wrong.
func (n *node) terminate(ctx context.Context) error {
	n.netns = ""
	if _, err := docker(ctx, "stop", "-t", "30", n.container); err != nil {
		return err
	}
	_, err := n.expect(ctx, exited(0))
	return err
}

// A status is the part of "docker inspect" that is used.
type status struct {
	State struct {
		Status   string
		Running  bool
		ExitCode int
	}
	NetworkSettings struct{ SandboxKey string }
}

func (s status) String() string {
	if s.State.Status == "exited" {
		return exited(s.State.ExitCode)
	}
	return s.State.Status
}

func exited(code int) string { return fmt.Sprint("stopped with exit code ", code) }

func (n *node) inspect(ctx context.Context) (status, error) {
	var s status
	text, err := docker(ctx, "inspect", "--format", "{{json .}}", n.container)
	if err == nil {
		err = json.Unmarshal([]byte(text), &s)
	}
	return s, err
}

// expect checks a container's status, and returns it as evidence.
func (n *node) expect(ctx context.Context, want string) (string, error) {
	s, err := n.inspect(ctx)
	if err == nil && s.String() != want {
		err = fmt.Errorf("%s is %s, and should be %s", n.Name, s, want)
	}
	return n.Name + " is " + want, err
}

func (n *node) saveLog(ctx context.Context, path string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(execute(ctx, nil, file, file, "docker", "logs", n.container), file.Close())
}

const probeTimeout = 2 * time.Second

// Ready implements nemesis.Cluster.
func (c *Cluster) Ready(ctx context.Context, node nemesis.Node) error {
	n := c.lookup(node)[0]
	_, err := c.get(ctx, n, "/readyz")
	if err != nil {
		if s, inspectErr := n.inspect(ctx); inspectErr == nil && !s.State.Running {
			return fmt.Errorf("%s is %s", n.Name, s)
		}
	}
	return err
}

// Metric implements nemesis.Cluster.
func (c *Cluster) Metric(ctx context.Context, node nemesis.Node, name string) (float64, error) {
	page, err := c.get(ctx, c.lookup(node)[0], "/metrics")
	if err != nil {
		return 0, err
	}
	sum, found := 0.0, false
	for line := range strings.Lines(page) {
		if !strings.HasPrefix(line, name+" ") && !strings.HasPrefix(line, name+"{") {
			continue
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
		if err != nil {
			return 0, err
		}
		sum, found = sum+value, true
	}
	if !found {
		return 0, fmt.Errorf("%s has no metric %s", node.Name, name)
	}
	return sum, nil
}

func (c *Cluster) get(ctx context.Context, n *node, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+netip.AddrPortFrom(n.ip, httpPort).String()+path, nil)
	if err != nil {
		return "", err
	}
	response, err := c.http.Do(request)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s answered %s: %s", n.Name, response.Status, strings.TrimSpace(string(body)))
	}
	return string(body), err
}
