package e2e

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

func TestTopicsAreCreatedListedAndDeleted(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()
	p := topic{t, c, "orders"}
	wantText(t, c.Command(t, "topic", "list", "--json").Output(), "[]\n")

	wantParts(t, p.command("topic create", "--partitions", "3").Output(), "orders", "3 partitions", "1 replica", "quorum 1", "8MiB")
	wantError(t, p.command("topic create").Run(), 1, "orders", "exists")
	wantParts(t, p.command("topic create", "--if-not-exists").Output(), "exists", "3 partitions")
	wantError(t, c.Command(t, "topic", "create", "t", "--replicas", "1", "--quorum", "2").Run(), 2, "quorum")

	wantText(t, c.Command(t, "topic", "list", "--json").Output(),
		`[{"name":"orders","partitions":3,"replicas":1,"quorum":1,"max_message_size":8388608,"retention_ms":604800000,"retention_size":null,"durability":"synced","sync_count":null,"sync_size":null,"sync_interval_ms":null,"compact":false,"compact_interval_ms":null,"tombstone_retention_ms":null}]`+"\n")
	wantParts(t, c.Command(t, "topic", "list").Output(), "orders")
	wantParts(t, c.Command(t, "__complete", "consume", "or").Output(), "orders\n")
	p.produce("a\n").Output()
	wantParts(t, p.command("topic describe").Output(), "3 partitions", c.Brokers[0].Addr)

	wantError(t, p.command("topic delete").Input("y\n").Run(), 2, "--yes")
	wantText(t, p.contents(), "a\n")
	p.command("topic delete", "--yes").Output()
	wantError(t, p.command("topic delete", "--yes").Run(), 1, "orders")
	wantError(t, p.command("topic describe").Run(), 1, "quire topic create orders")
	p.command("topic create").Output()
	wantText(t, p.contents(), "")
}

func TestTopicsAreAltered(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()
	p := topic{t, c, "logs"}
	wantParts(t, p.command("topic create", "--retention", "36H", "--retention-size", "1gib").Output(), "retention 36h", "size 1GiB")
	wantParts(t, p.command("topic alter", "--max-message-size", "4").Output(), "up to 4,", "retention 36h", "size 1GiB")
	wantParts(t, p.command("topic alter", "--retention", "Forever").Output(), "up to 4,", "retention forever", "size 1GiB")
	wantText(t, p.command("topic alter", "--retention-size", "unlimited", "--quorum", "majority", "--json").Output(),
		`{"name":"logs","partitions":1,"replicas":1,"quorum":1,"max_message_size":4,"retention_ms":null,"retention_size":null,"durability":"synced","sync_count":null,"sync_size":null,"sync_interval_ms":null,"compact":false,"compact_interval_ms":null,"tombstone_retention_ms":null}`+"\n")
	wantParts(t, c.Command(t, "topic", "list").Output(), "forever", "unlimited")
	wantError(t, p.produce("fives\n").Run(), 1, "line 1")

	wantError(t, p.command("topic alter", "--quorum", "2").Run(), 2, "quorum")
	wantError(t, p.command("topic alter", "--retention", "500ms").Run(), 2, "retention")
	wantError(t, p.command("topic alter", "--replicas", "3").Run(), 1, "bookie")
	wantError(t, c.Command(t, "topic", "alter", "absent", "--retention", "1d").Run(), 1, "quire topic create absent")
}

func TestBufferedTopicsAreSetUpAndOutliveAKill(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()
	p := topic{t, c, "logs"}
	wantError(t, p.command("topic create", "--sync-count", "5").Run(), 2, "needs buffered durability")
	for _, flag := range []string{"--durability=lazy", "--sync-count=0", "--sync-size=0", "--sync-interval=0", "--sync-interval=2h"} {
		wantError(t, p.command("topic create", "--durability", "buffered", flag).Run(), 2)
	}
	wantParts(t, p.command("topic create", "--durability", "Buffered").Output(), "buffered (synced after 1s)")
	wantParts(t, p.command("topic alter", "--sync-count", "500", "--sync-size", "4MiB", "--sync-interval", "1h").Output(),
		"synced after 500 messages or 4MiB or 1h")
	wantParts(t, p.command("topic alter", "--sync-count", "unlimited", "--json").Output(),
		`"durability":"buffered","sync_count":null,"sync_size":4194304,"sync_interval_ms":3600000`)

	p.produce("a\nb\n").Output()
	c.Kill()
	c.Start()
	p.produce("c\n").Output()
	wantText(t, p.contents(), "a\nb\nc\n")
	wantParts(t, p.command("topic describe", "--json").Output(), `"end":3`, `"gaps":[]`)
	wantParts(t, p.command("topic alter", "--durability", "synced", "--json").Output(), `"sync_size":null,"sync_interval_ms":null`)
}

func TestTopicsAreCompactedAndTruncated(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()
	p := topic{t, c, "prices"}
	wantError(t, p.command("topic create", "--compact-interval", "1m").Run(), 2, "only a compacted topic")
	wantError(t, p.command("topic create", "--tombstone-retention", "1m").Run(), 2, "needs --compact")
	wantParts(t, p.command("topic create", "--compact", "--tombstone-retention", "2h").Output(), "retention forever, compacted every 1h, tombstones kept 2h")
	p.produce("tea=1\njam=2\ntea=3\nham=4\n", "--key-separator", "=").Output()
	p.produce(`{"key":"jam","value":null}`+"\n", "--format", "json").Output()
	wantError(t, p.produce("no key\n").Run(), 1, "line 1", "needs a key")
	p.command("topic compact").Output()
	wantParts(t, p.contents("--json"), `"offset":2`, `"value":"3"`, `"offset":4`, `"key":"jam","value":null`)
	wantText(t, p.contents(), "3\n4\n\n")

	wantError(t, p.command("topic truncate", "--yes").Run(), 2, "--before")
	wantError(t, p.command("topic truncate", "--before", "3").Run(), 2, "--yes")
	wantError(t, p.command("topic truncate", "--before", "6", "--yes").Run(), 1, "past the end")
	wantText(t, p.command("topic truncate", "--before", "3", "--partition", "0", "--yes", "--json").Output(), `[{"partition":0,"start":3,"end":5}]`+"\n")
	c.Kill()
	c.Start()
	wantText(t, p.contents(), "4\n\n")
	wantParts(t, p.command("topic alter", "--compact=false", "--json").Output(), `"retention_ms":null`, `"compact":false`)
	wantError(t, p.command("topic compact").Run(), 1, "not compacted")
}

func TestBench(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()

	t.Run("reports what it wrote", func(t *testing.T) {
		p := newTopic(t, c, "--partitions", "2")
		written := 0
		for _, flags := range []string{"--rate 100", "--in-flight 1", "--in-flight 500 --size 100"} {
			text := p.command("bench", strings.Fields("--json --duration 200ms "+flags)...).Output()
			got := decode[map[string]float64](t, text)
			for _, field := range []string{"messages", "produce_per_second", "consume_per_second", "ack_p50_ms", "ack_p99_ms"} {
				if got[field] <= 0 {
					t.Errorf("%s: no %s in %s", flags, field, text)
				}
			}
			if written += int(got["messages"]); flags == "--rate 100" && written != 20 {
				t.Errorf("200ms at 100 a second made %d messages", written)
			}
		}
		if d := decode[description](t, p.command("topic describe", "--json").Output()); d.Partitions[0].End+d.Partitions[1].End != written {
			t.Errorf("bench reported %d messages, and the topic is %+v", written, d)
		}
	})

	t.Run("spares a topic with other messages", func(t *testing.T) {
		p := newTopic(t, c)
		p.produce("precious\n").Output()
		wantError(t, p.command("bench").Run(), 1, "--yes")
		wantText(t, p.contents(), "precious\n")
		wantParts(t, p.command("bench", "--yes", "--duration", "1ms").Output(), "messages/s", "p99")
		wantError(t, c.Command(t, "bench", "absent").Run(), 1, "quire topic create absent")
	})
}

func TestUnreachableBrokerIsOneLine(t *testing.T) {
	t.Parallel()
	nowhere := procs.ReserveAddr(t)
	for _, command := range []string{"topic list", "produce t", "consume t", "bench t", "cluster status --wait"} {
		args := append(strings.Fields(command), "--brokers", nowhere, "--timeout", "300ms")
		wantError(t, quire.Command(t, args...).Run(), 1, nowhere)
	}
}

func TestClientSaysThatItIsWaitingForAServer(t *testing.T) {
	t.Parallel()
	c := newServer(t)
	waiter := c.Command(t, "topic", "list", "--json").Start()
	waiter.Await("it says why it waits", func() bool { return waiter.Stderr() != "" })
	c.Start()
	result := waiter.Wait()
	wantError(t, result, 0, c.Brokers[0].Addr, "connection refused", "still trying")
	wantText(t, result.Stdout, "[]\n")
}

func TestStatusWaitsForHealthUntilItsTimeout(t *testing.T) {
	t.Parallel()
	c := quire.NewCluster(t, 1, 1, 1)
	waiter := c.Command(t, "cluster", "status", "--wait", "--timeout", "0").Start()
	c.Start()
	if result := waiter.Wait(); result.Code != 0 {
		t.Errorf("got %+v", result)
	}

	p := newTopic(t, c, "--replicas", "1")
	p.produce("a\n").Output()
	c.Bookies[0].Kill()
	c.Brokers[0].Await("the cluster is unhealthy", func() bool { return c.Command(t, "cluster", "status").Run().Code == 1 })
	result := c.Command(t, "cluster", "status", "--wait", "--timeout", "2s").Run()
	wantError(t, result, 1, "not healthy")
	wantParts(t, result.Stdout, c.Bookies[0].Addr, "down")
}

func TestBadUsageIsOneLineAndExitsTwo(t *testing.T) {
	t.Parallel()
	// Were a line wrongly taken, these variables would keep it to the test's ports.
	addr := procs.ReserveAddr(t)
	env := []string{"QUIRE_BROKERS=" + addr, "QUIRE_TIMEOUT=1ms", "QUIRE_LISTEN=" + addr, "QUIRE_HTTP=" + procs.ReserveAddr(t)}
	two := "a=" + addr + ",b=" + procs.ReserveAddr(t)
	for line, want := range map[string]string{
		"":                 "give a command",
		"prodce t --key k": `unknown command "prodce"`,
		"topic":            "alter, compact, create, delete, describe, list, resize or truncate",
		"topic make t":     `unknown command "make"`,
		"help topic make":  `unknown command "make"`,
		"completion dos":   "bash",
		"version now":      `unexpected argument "now"`,
		"topic create":     "TOPIC is missing",
		"topic create a/b": "use only",
		"topic create " + strings.Repeat("t", 250):            "249",
		"topic create t --partitions 10001":                   "10000",
		"topic create t --partitions 0":                       "--partitions",
		"topic create t --max-message-size 9MiB":              "8MiB",
		"topic create t --retention 0":                        "more than 0",
		"topic create t --retention always":                   "or forever",
		"topic alter t --retention-size 0":                    "more than 0",
		"topic alter t":                                       "give a setting",
		"cluster move t 0":                                    "--to is required",
		"cluster move t x --to " + addr:                       "PARTITION",
		"cluster drain":                                       "ADDR is missing",
		"cluster backup":                                      "FILE is missing",
		"topic resize t --partitions +2":                      "want the total",
		"serve --max-disk 0":                                  "more than 0",
		"serve metastore --data d --id a":                     "give --peers",
		"serve metastore --data d --join " + addr:             "--id is required",
		"serve metastore --data d --restore f --join " + addr: "one node",
		"topic list --brokers nowhere":                        "HOST:PORT",
		"topic list --timeout 5":                              "such as 500ms",
		"produce t --bogus":                                   "--bogus",
		"produce t --acks some":                               "all, none, one or quorum",
		"produce t --header h":                                "KEY=VALUE",
		"produce t --key k --key-separator :":                 "not both",
		"produce t --format json --key k":                     "--format json",
		"consume":                                             "TOPIC is missing",
		"consume t --from yesterday":                          "earliest, latest",
		"consume t --count -1":                                "at least 0",
		"consume t --group g --partition 0":                   "not both",
		"consume t --group=":                                  "group name",
		"consume t --member m":                                "need --group",
		"consume t --group g --session-timeout 10ms":          "from 1s to 1h",
		"topic resize t":                                      "--partitions is required",
		"topic resize t --partitions 0":                       "from 1",
		"group describe":                                      "GROUP is missing",
		"group delete ..":                                     "cannot be",
		"group seek g":                                        "TOPIC is missing",
		"group seek g t":                                      "--to is required",
		"group seek g t --to soon":                            "earliest, latest",
		"serve --data=":                                       "--data cannot be empty",
		"serve --data ~other/d":                               "full path",
		"serve --data ~/d":                                    "cannot expand ~",
		"bench t --size 1":                                    "16 bytes",
		"serve bokie":                                         `unknown command "bokie"`,
		"serve --segment-size 1KiB":                           "from 1MiB",
		"serve --listen 7650":                                 "HOST:PORT",
		"serve --listen 0.0.0.0:0":                            "--insecure",
		"serve --http :0":                                     "--insecure",
		"serve --config absent.yaml":                          "absent.yaml",
		"serve broker":                                        "--metastore is required",
		"serve bookie --metastore " + addr:                    "--data is required",
		"serve metastore --data d --id b --peers a=" + addr:   "not among --peers",
		"serve metastore --data d --id a --peers " + two:      "1, 3 or 5",
		"serve metastore --data d --id a --peers c=" + addr + "," + two: "a and c the same address",
	} {
		cmd := quire.Command(t, strings.Fields(line)...)
		cmd.Env = append(cmd.Env, env...)
		result := cmd.Run()
		wantError(t, result, 2, want)
		wantText(t, result.Stdout, "")
	}
}

func TestHelpAndCompletionGoToStandardOutput(t *testing.T) {
	t.Parallel()
	wantParts(t, quire.Command(t, "--help").Output(), "serve", "produce", "consume")
	wantParts(t, quire.Command(t, "help", "topic", "create").Output(), "--partitions")
	for _, shell := range []string{"bash", "zsh", "fish", "powershell"} {
		wantParts(t, quire.Command(t, "completion", shell).Output(), "__complete")
	}
	wantParts(t, quire.Command(t, "__complete", "produce", "t", "--acks", "").Output(), "quorum\n")
}
