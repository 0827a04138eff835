package kafkaclients

// This file takes kcat, kafka-python and confluent-kafka through the same steps, and checks each with Quire's own
// commands.

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/trust"
)

// settings are a client's, by librdkafka's names.
type settings map[string]string

// A tool is a client that can take these commands:
//
//	produce TOPIC            writes each line KEY:VALUE of its input, with the header origin=test
//	consume TOPIC N          prints the first N messages as "KEY:VALUE HEADERS"
//	drain TOPIC              prints partition 0 in that way, until it is at the latest offset
//	group TOPIC GROUP N      does so as a member of a group, and commits
//	offset TOPIC TIMESTAMP   prints the first offset of partition 0 that is as late, or -1
type tool struct {
	name    string
	command func(t *testing.T, s settings, args ...string) *procs.Command
	// mechanisms are those of SASL with which it can show a token.
	mechanisms []string
	idempotent bool
}

var (
	kcat           = tool{"kcat", kcatCommand, []string{"PLAIN"}, true}
	kafkaPython    = tool{"kafka-python", script("use_kafka_python.py"), []string{"PLAIN", "OAUTHBEARER"}, false}
	confluentKafka = tool{"confluent-kafka", script("use_confluent_kafka.py"), []string{"PLAIN", "OAUTHBEARER"}, true}
	tools          = []tool{kcat, kafkaPython, confluentKafka}
)

func kcatCommand(t *testing.T, s settings, args ...string) *procs.Command {
	t.Helper()
	var flags []string
	for name, value := range s {
		flags = append(flags, "-X", name+"="+value)
	}
	const format = `%k:%s %h\n`
	switch command, topic := args[0], args[1]; command {
	case "produce":
		flags = append(flags, "-P", "-t", topic, "-K", ":", "-H", "origin=test")
	case "consume":
		flags = append(flags, "-C", "-t", topic, "-c", args[2], "-f", format)
	case "drain":
		flags = append(flags, "-C", "-t", topic, "-e", "-f", format)
	case "group":
		flags = append(flags, "-X", "auto.offset.reset=earliest", "-c", args[3], "-f", format, "-G", args[2], topic)
	case "offset":
		flags = append(flags, "-Q", "-t", topic+":0:"+args[2])
	}
	return procs.Binary("kcat").Command(t, flags...)
}

func script(name string) func(*testing.T, settings, ...string) *procs.Command {
	return func(t *testing.T, s settings, args ...string) *procs.Command {
		t.Helper()
		first := []string{filepath.Join(moduleDir, "testdata", name), string(testkit.Must(json.Marshal(s))(t))}
		return procs.Binary("/usr/bin/python3").Command(t, append(first, args...)...)
	}
}

// A fixture is one tool's use of a cluster that it shares.
type fixture struct {
	t       *testing.T
	cluster *procs.Cluster
	tool    tool
	// topic is named for the test.
	topic    string
	settings settings
}

// with runs a parallel subtest with a fixture.
func with(t *testing.T, c *procs.Cluster, tool tool, name string, test func(f *fixture)) {
	t.Helper()
	t.Run(tool.name+"/"+name, func(t *testing.T) {
		t.Parallel()
		topic := regexp.MustCompile(`\W`).ReplaceAllString(tool.name+"-"+name, "-")
		test(&fixture{t, c, tool, topic, settings{"bootstrap.servers": c.Brokers[0].Addr}})
	})
}

func (f *fixture) command(args ...string) *procs.Command {
	return f.tool.command(f.t, f.settings, args...)
}

func (f *fixture) quire(args ...string) *procs.Command { return f.cluster.Command(f.t, args...) }

func (f *fixture) createTopic(partitions int) {
	f.quire("topic", "create", f.topic, "--partitions", fmt.Sprint(partitions)).Output()
}

// messages returns lines from first to last, which have 16 keys and compress well.
func messages(first, last int) string {
	var lines strings.Builder
	for i := first; i <= last; i++ {
		fmt.Fprintf(&lines, "key%d:%d-%s\n", i%16, i, strings.Repeat("abc", 50))
	}
	return lines.String()
}

// wantMessages requires what a consumer has printed to be the lines with their header, each key's in order.
func (f *fixture) wantMessages(got, lines string) {
	f.t.Helper()
	byKey := func(text string) []string {
		return slices.SortedStableFunc(strings.Lines(text), func(a, b string) int {
			return strings.Compare(strings.Split(a, ":")[0], strings.Split(b, ":")[0])
		})
	}
	if want := strings.ReplaceAll(lines, "\n", " origin=test\n"); !slices.Equal(byKey(got), byKey(want)) {
		f.t.Fatalf("got these %d messages:\n%s\nwant %d:\n%s", strings.Count(got, "\n"), shorten(got), strings.Count(want, "\n"), shorten(want))
	}
}

// readWithQuire prints the rest of the topic as a tool would.
func (f *fixture) readWithQuire(flags ...string) string {
	var lines strings.Builder
	for line := range strings.Lines(f.quire(append([]string{"consume", f.topic, "--until-end", "--json"}, flags...)...).Output()) {
		var m struct {
			Key, Value string
			Headers    []struct{ Key, Value string }
		}
		testkit.Check(f.t, json.Unmarshal([]byte(line), &m))
		fmt.Fprintf(&lines, "%s:%s", m.Key, m.Value)
		for _, h := range m.Headers {
			fmt.Fprintf(&lines, " %s=%s", h.Key, h.Value)
		}
		lines.WriteString("\n")
	}
	return lines.String()
}

func (f *fixture) writeWithQuire(lines string, flags ...string) {
	f.quire(append([]string{"produce", f.topic, "--key-separator", ":", "--header", "origin=test"}, flags...)...).Input(lines).Output()
}

// wantStored requires some record of the topic's first n to be as described. A client that thinks a broker too old for a
// codec, or for idempotence, goes on without it.
func (f *fixture) wantStored(n int, what string, is func(*kgo.Record) bool) {
	f.t.Helper()
	reader := testkit.Must(kgo.NewClient(kgo.SeedBrokers(f.cluster.Brokers[0].Addr), kgo.ConsumeTopics(f.topic)))(f.t)
	defer reader.Close()
	ctx, cancel := context.WithTimeout(f.t.Context(), testkit.Timeout)
	defer cancel()
	for n > 0 {
		fetches := reader.PollFetches(ctx)
		testkit.Check(f.t, fetches.Err())
		if n -= fetches.NumRecords(); slices.ContainsFunc(fetches.Records(), is) {
			return
		}
	}
	f.t.Fatalf("no record is %s", what)
}

func TestClients(t *testing.T) {
	t.Parallel()
	c := quire.NewCluster(t, 1, 3, 3).Start()
	for _, tool := range tools {
		for id, codec := range []string{"none", "gzip", "snappy", "lz4", "zstd"} {
			with(t, c, tool, "exchanges "+codec+" with Quire", func(f *fixture) { exchangeWithQuire(f, codec, uint8(id)) })
		}
		if tool.idempotent {
			with(t, c, tool, "writes with idempotence", writeWithIdempotence)
		}
		with(t, c, tool, "resumes from a commit", resumeFromCommit)
		with(t, c, tool, "finds offsets by time", findOffsetsByTime)
		with(t, c, tool, "reads a compacted topic", readCompacted)
		with(t, c, tool, "reads a topic that compaction has emptied", readEmptied)
	}
	with(t, c, kcat, "lists the cluster", listCluster)
	with(t, c, kafkaPython, "administers", administer)
	with(t, c, confluentKafka, "administers", administer)
	with(t, c, confluentKafka, "copies in transactions", copyInTransactions)
	for _, kind := range []string{"cooperative", "static"} {
		with(t, c, confluentKafka, "has "+kind+" members", func(f *fixture) {
			f.createTopic(4)
			f.command(kind, f.topic).Output()
		})
	}
	with(t, c, tool{name: "rsyslog"}, "ships and reads logs", shipAndReadLogs)
}

func exchangeWithQuire(f *fixture, codec string, id uint8) {
	f.createTopic(3)
	f.settings["compression.codec"] = codec
	f.command("produce", f.topic).Input(messages(1, 1000)).Output()
	f.wantStored(1000, "in "+codec, func(r *kgo.Record) bool { return r.Attrs.CompressionType() == id })
	f.wantMessages(f.readWithQuire(), messages(1, 1000))

	// The clients hash keys in different ways, so Quire's messages have keys of their own.
	others := strings.ReplaceAll(messages(1, 1000), "key", "other")
	f.writeWithQuire(others, "--compression", codec)
	f.wantMessages(f.command("consume", f.topic, "2000").Output(), messages(1, 1000)+others)
}

// copyInTransactions checks that each message is copied once, through an abort and a change of producer.
func copyInTransactions(f *fixture) {
	source := f.topic
	f.createTopic(1)
	f.command("produce", source).Input(messages(1, 400)).Output()
	f.topic += "-copy"
	f.createTopic(3)
	f.command("copy", source, f.topic, "400").Output()
	f.wantMessages(f.command("consume", f.topic, "400").Output(), messages(1, 400))
	f.wantMessages(f.readWithQuire(), messages(1, 400))
}

// readCompacted has a tool read past holes within a batch, between batches, and at the end of a ledger.
func readCompacted(f *fixture) {
	f.quire("topic", "create", f.topic, "--compact", "--tombstone-retention", "1s").Output()
	f.settings["compression.codec"] = "zstd"
	f.command("produce", f.topic).Input("gone:0\nfirst:1\n" + messages(1, 500) + "middle:2\n" + messages(501, 1000)).Output()
	f.writeWithQuire(messages(1001, 1100))
	f.deleteKey("gone")
	kept := "first:1\nmiddle:2\n" + messages(1085, 1100)
	f.wantMessages(f.command("drain", f.topic).Output(), kept)
	f.wantMessages(f.command("group", f.topic, f.topic, "18").Output(), kept)
	f.writeWithQuire("last:3\n")
	f.wantMessages(f.command("group", f.topic, f.topic, "1").Output(), "last:3\n")
	f.wantMessages(f.command("consume", f.topic, "19").Output(), kept+"last:3\n")
}

func readEmptied(f *fixture) {
	f.quire("topic", "create", f.topic, "--compact", "--tombstone-retention", "1s").Output()
	f.writeWithQuire("gone:0\n")
	f.deleteKey("gone")
	f.wantMessages(f.command("drain", f.topic).Output(), "")
}

// deleteKey returns once compaction has removed the key's tombstone too.
func (f *fixture) deleteKey(key string) {
	f.quire("produce", f.topic, "--format", "json").Input(fmt.Sprintf(`{"key":%q,"value":null}`, key)).Output()
	testkit.Until(f.t, "the tombstone is gone", func() bool {
		f.quire("topic", "compact", f.topic).Output()
		return !strings.Contains(f.readWithQuire(), key)
	})
}

func writeWithIdempotence(f *fixture) {
	f.createTopic(3)
	maps.Copy(f.settings, settings{"enable.idempotence": "true", "batch.num.messages": "20"})
	f.command("produce", f.topic).Input(messages(1, 2000)).Output()
	f.wantStored(2000, "from a producer with an id", func(r *kgo.Record) bool { return r.ProducerID >= 0 })
	f.wantMessages(f.readWithQuire(), messages(1, 2000))
}

// resumeFromCommit passes a group from the tool to itself, to Quire's consumer, and back.
func resumeFromCommit(f *fixture) {
	f.createTopic(3)
	f.writeWithQuire(messages(1, 300))
	read := f.command("group", f.topic, f.topic, "100").Output()
	read += f.command("group", f.topic, f.topic, "100").Output()
	read += f.readWithQuire("--group", f.topic)
	f.wantMessages(read, messages(1, 300))
	f.writeWithQuire(messages(301, 400))
	f.wantMessages(f.command("group", f.topic, f.topic, "100").Output(), messages(301, 400))
}

func findOffsetsByTime(f *fixture) {
	f.createTopic(1)
	var lines string
	for _, second := range []int{10, 30, 20, 40} {
		lines += fmt.Sprintf(`{"value":"v","timestamp":"1970-01-01T00:00:%dZ"}`+"\n", second)
	}
	f.quire("produce", f.topic, "--format", "json").Input(lines).Output()
	for timestamp, want := range map[string]string{"1": "0", "15000": "1", "30000": "1", "30001": "3", "40001": "-1"} {
		if got := strings.Fields(f.command("offset", f.topic, timestamp).Output()); got[len(got)-1] != want {
			f.t.Errorf("the offset at %s ms is %v, want %s", timestamp, got, want)
		}
	}
}

func listCluster(f *fixture) {
	f.createTopic(5)
	listing := procs.Binary("kcat").Command(f.t, "-b", f.cluster.Brokers[0].Addr, "-L").Output()
	wanted := []string{fmt.Sprintf("topic %q with 5 partitions", f.topic)}
	for _, n := range f.cluster.Brokers {
		wanted = append(wanted, "at "+n.Addr)
	}
	for _, want := range wanted {
		if !strings.Contains(listing, want) {
			f.t.Errorf("the listing lacks %q:\n%s", want, listing)
		}
	}
}

func administer(f *fixture) {
	f.command("admin", f.topic).Output()
	var topic struct {
		Replicas    int
		RetentionMs int `json:"retention_ms"`
		Partitions  []any
	}
	testkit.Check(f.t, json.Unmarshal([]byte(f.quire("topic", "describe", f.topic, "--json").Output()), &topic))
	if topic.Replicas != 3 || topic.RetentionMs != 7_200_000 || len(topic.Partitions) != 3 {
		f.t.Errorf("the topic is %+v", topic)
	}
	if list := f.quire("topic", "list").Output(); strings.Contains(list, f.topic+"-") {
		f.t.Errorf("a topic that was deleted or refused exists:\n%s", list)
	}
}

func TestClientsWithTLSAndTokens(t *testing.T) {
	t.Parallel()
	c := quire.NewCluster(t, 1, 3, 2).Secure().Start()
	for _, tool := range tools {
		for _, mechanism := range tool.mechanisms {
			with(t, c, tool, mechanism, func(f *fixture) {
				f.createTopic(3)
				token := strings.TrimSpace(f.quire("token", "create", f.topic, "--produce", f.topic, "--consume", f.topic).Output())
				maps.Copy(f.settings, settings{
					"security.protocol": "SASL_SSL", "ssl.ca.location": filepath.Join(c.Secrets.Dir, trust.CAFile),
					"sasl.mechanism": mechanism, "sasl.username": "anyone", "sasl.password": token,
				})
				f.command("produce", f.topic).Input(messages(1, 100)).Output()
				f.wantMessages(f.command("group", f.topic, f.topic, "100").Output(), messages(1, 100))

				f.settings["sasl.password"] = "wrong"
				if result := f.command("produce", f.topic).Input(messages(101, 101)).Run(); result.Code == 0 {
					f.t.Errorf("a wrong token was accepted: %s", result.Stderr)
				}
				f.wantMessages(f.readWithQuire(), messages(1, 100))
			})
		}
	}
}
