package containers

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
)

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
