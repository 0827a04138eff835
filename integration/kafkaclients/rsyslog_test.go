package kafkaclients

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

// rsyslogConfig sends the file "in" to a topic with omkafka, and copies the topic to the file "out" with imkafka.
const rsyslogConfig = `
global(workDirectory="$DIR")
module(load="imfile")
module(load="imkafka")
module(load="omkafka")
template(name="message" type="string" string="%rawmsg%")
template(name="line" type="string" string="%rawmsg%\n")

input(type="imfile" file="$DIR/in" tag="test" ruleset="ship")
ruleset(name="ship") {
	action(type="omkafka" broker="$BROKER" topic="$TOPIC" template="message" partitions.auto="on"
		confParam=["compression.codec=snappy"])
}

input(type="imkafka" broker="$BROKER" topic="$TOPIC" consumergroup="$TOPIC" ruleset="keep"
	confParam=["auto.offset.reset=earliest", "auto.commit.interval.ms=100"])
ruleset(name="keep") {
	action(type="omfile" file="$DIR/out" template="line")
}
`

func shipAndReadLogs(f *fixture) {
	f.createTopic(3)
	dir, lines := f.t.TempDir(), messages(1, 500)
	values := map[string]string{"DIR": dir, "BROKER": f.cluster.Brokers[0].Addr, "TOPIC": f.topic}
	config := os.Expand(rsyslogConfig, func(name string) string { return values[name] })
	for name, text := range map[string]string{"conf": config, "in": lines, "out": ""} {
		testkit.Check(f.t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	rsyslog := procs.Binary("/usr/sbin/rsyslogd").Command(f.t, "-n", "-f", filepath.Join(dir, "conf"), "-i", "NONE").Start()
	var copied string
	rsyslog.Await("it has read the lines back", func() bool {
		copied = string(testkit.Must(os.ReadFile(filepath.Join(dir, "out")))(f.t))
		return len(copied) >= len(lines)
	})
	for reader, got := range map[string]string{"imkafka": copied, "Quire": f.quire("consume", f.topic, "--until-end").Output()} {
		if !slices.Equal(slices.Sorted(strings.Lines(got)), slices.Sorted(strings.Lines(lines))) {
			f.t.Errorf("%s has read:\n%s", reader, shorten(got))
		}
	}
	rsyslog.Await("its group has committed every line", func() bool {
		return f.committed() == strings.Count(lines, "\n")
	})
}

// committed returns the sum of the offsets that the topic's group has committed.
func (f *fixture) committed() (sum int) {
	var group struct{ Partitions []struct{ Committed int } }
	testkit.Check(f.t, json.Unmarshal([]byte(f.quire("group", "describe", f.topic, "--json").Output()), &group))
	for _, p := range group.Partitions {
		sum += max(p.Committed, 0)
	}
	return sum
}
