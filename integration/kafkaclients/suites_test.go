package kafkaclients

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

// seed is Kafka's usual address, which the suites of franz-go and kafka-go use.
const seed = "127.0.0.1:9092"

func TestFranzGo(t *testing.T) {
	suite{
		name: "franz-go", pkg: "github.com/twmb/franz-go/pkg/kgo", files: "*_test.go",
		edits: []edit{
			// The test needs a limit that lets in 5 MiB, and Quire refuses one above 8 MiB.
			{"consumer_test.go", `maxMsg := "10485760"`, `maxMsg := "8388608"`},
		},
		env:  []string{"KGO_SEEDS=" + seed, "KGO_TEST_RF=1", "KGO_TEST_RECORDS=20000"},
		seed: seed,
		start: func(t *testing.T, _ string) *procs.Cluster {
			t.Helper()
			c := newCluster(t, 1, 2, "--auto-create-topics")
			listenOn(c.Brokers[0], seed)
			return startInOrder(c)
		},
	}.run(t)
}

func TestSarama(t *testing.T) {
	suite{
		name: "sarama", pkg: "github.com/IBM/sarama", tags: "functional", files: "functional_*_test.go",
		helper: "github.com/Shopify/toxiproxy/v2/cmd/server",
		edits: []edit{
			// TestFuncIdempotentBufferedSequence looks for a Java exception in the broker's log, and would never find one.
			{"functional_producer_test.go", `t.Logf("producer error: %v", perr.Err)`, `t.Errorf("producer error: %v", perr.Err)`},
		},
		// Kafka 4.0 has no old message formats either, so the suite leaves them out.
		env: []string{"KAFKA_VERSION=4.0.0", "TOXIPROXY_ADDR=http://127.0.0.1:8474", "PATH=" + filepath.Join(moduleDir, "testdata", "bin")},
		start: func(t *testing.T, toxiproxy string) *procs.Cluster {
			t.Helper()
			// The suite expects broker N behind the proxy kafkaN, on port 2909N.
			c := newCluster(t, 3, 5)
			var proxies []map[string]any
			for i, n := range c.Brokers {
				port := fmt.Sprint(29091 + i)
				n.Args = append(n.Args, "--kafka-advertise", "localhost:"+port)
				proxies = append(proxies,
					map[string]any{"name": fmt.Sprint("kafka", i+1), "listen": "127.0.0.1:" + port, "upstream": n.Addr, "enabled": true})
			}
			config := filepath.Join(t.TempDir(), "proxies.json")
			testkit.Check(t, os.WriteFile(config, testkit.Must(json.Marshal(proxies))(t), 0o600))
			proxy := procs.Binary(toxiproxy).Command(t, "-host", "127.0.0.1", "-port", "8474", "-config", config).Start()
			serveCompose(t, startInOrder(c))
			proxy.Await("it listens", func() bool {
				conn, err := net.Dial("tcp", "127.0.0.1:8474")
				return err == nil && conn.Close() == nil
			})
			return c
		},
	}.run(t)
}

// serveCompose does what testdata/bin/docker is asked to, such as "compose stop kafka-3".
func serveCompose(t *testing.T, c *procs.Cluster) {
	t.Helper()
	listener := testkit.Must(net.Listen("tcp", "127.0.0.1:8475"))(t)
	t.Cleanup(func() { _ = listener.Close() })
	serve := func(conn net.Conn) {
		defer func() { _ = conn.Close() }()
		line, _ := bufio.NewReader(conn).ReadString('\n')
		match := regexp.MustCompile(`^compose (stop|start|logs) .*kafka-([1-5])\n`).FindStringSubmatch(line)
		if match == nil {
			t.Errorf("the suite has run docker %s", line)
			return
		}
		switch broker := c.Brokers[match[2][0]-'1']; match[1] {
		case "stop":
			broker.Signal(syscall.SIGTERM)
			broker.Wait()
		case "start":
			broker.Start()
			broker.AwaitReady()
		default:
			_, _ = io.WriteString(conn, broker.Stderr())
		}
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serve(conn)
		}
	}()
}

func TestKafkaGo(t *testing.T) {
	suite{
		name: "kafka-go", pkg: "github.com/segmentio/kafka-go", files: "*_test.go",
		edits: []edit{
			// The helper that reads a group's offsets calls a nil function, whatever the broker.
			{"reader_test.go", "Dialer:  config.Dialer,", "Dialer: config.Dialer, connect: makeConnect(ConsumerGroupConfig{Timeout: defaultTimeout}),"},
			// The test wants 12 messages for each of two readers, and shares 24 among three partitions.
			{"reader_test.go", "\"consumer group rebalance\",\n\t\t\tpartitions: 3", `"consumer group rebalance", partitions: 2`},
			// The test needs a session timeout that is too short. Kafka's least is 6 s by default, and Quire's is 1 s.
			{"conn_test.go", "SessionTimeout: int32(3 * time.Second / time.Millisecond),", "SessionTimeout: 500,"},
		},
		env:  []string{"KAFKA_VERSION=3.7.0", "KAFKA_SKIP_NETTEST=1"},
		seed: seed,
		start: func(t *testing.T, _ string) *procs.Cluster {
			t.Helper()
			c := quire.NewAllInOne(t, "--auto-create-topics", "--kafka-advertise", "localhost:9092")
			listenOn(c.Brokers[0], seed)
			// TestReadPartitionsNoTopic counts on a topic that an earlier test has left.
			startInOrder(c).Command(t, "topic", "create", "earlier").Output()
			return c
		},
	}.run(t)
}

// newCluster prepares a cluster with one metastore node, whose brokers have the flags.
func newCluster(t *testing.T, bookies, brokers int, flags ...string) *procs.Cluster {
	t.Helper()
	c := quire.NewCluster(t, 1, bookies, brokers)
	for _, n := range c.Brokers {
		n.Args = append(n.Args, flags...)
	}
	return c
}

func listenOn(n *procs.Node, addr string) {
	n.Addr, n.Args = addr, append(n.Args, "--listen", addr)
}

// startInOrder starts each node once those that it needs are ready. The brokers start one by one, so that their Kafka ids
// are in their order.
func startInOrder(c *procs.Cluster) *procs.Cluster {
	for _, nodes := range [][]*procs.Node{c.Metastore, c.Bookies} {
		for _, n := range nodes {
			n.Start()
		}
		for _, n := range nodes {
			n.AwaitReady()
		}
	}
	for _, n := range c.Brokers {
		n.Start()
		n.AwaitReady()
	}
	return c
}
