package console

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testkit"
)

const browser = "#/topics/events/partitions/0/messages"

// seeOffsets waits until the table's first and last rows have these offsets.
func (tab *tab) seeOffsets(first, last int64) {
	tab.t.Helper()
	tab.until(fmt.Sprintf(`['first', 'last'].map((end) => document.querySelector('tbody tr:' + end + '-child td')?.textContent).join() === '%d,%d'`, first, last))
}

func TestMessagesAreSoughtAndTailed(t *testing.T) {
	c := start(t, quire.NewAllInOne(t))
	c.create("events", 2)
	c.send("events", 0, numbered(0, 120)...)
	between := time.Now().Truncate(time.Millisecond).Add(time.Millisecond)
	c.Brokers[0].Await("the clock moves on", func() bool { return time.Now().After(between) })
	c.send("events", 0, numbered(120, 200)...)
	c.send("events", 1, client.Message{Value: []byte("elsewhere")})

	tab := openTab(t, c.console()+browser)
	tab.seeOffsets(150, 199)
	tab.click("Earlier")
	tab.seeOffsets(100, 149)
	tab.click("Oldest")
	tab.seeOffsets(0, 49)
	tab.click("Later")
	tab.seeOffsets(50, 99)

	for from, first := range map[string]int64{
		"77": 77, "-60": 140, "2001-02-03": 0,
		between.UTC().Format("2006-01-02 15:04:05.000"):                  120,
		between.In(time.FixedZone("", 2*60*60)).Format(time.RFC3339Nano): 120,
	} {
		tab.visit(browser + "?from=190")
		tab.seeOffsets(190, 199)
		tab.submit("[name=from]", from)
		tab.seeOffsets(first, first+49)
		tab.reload()
		tab.seeRow(fmt.Sprint(first), fmt.Sprintf("message %d.", first))
	}
	tab.submit("[name=from]", "2999-01-01")
	tab.see("Nothing has been written from there on")
	tab.allow("status of 400")
	tab.submit("[name=from]", "201")
	tab.see("past the end")
	tab.submit("[name=from]", "yesterday")
	tab.see(`Cannot seek to "yesterday"`)
	tab.visit(browser, "message 199.")
	tab.submit("[name=partition]", "1")
	tab.see("elsewhere")

	tab.visit(browser, "message 199.")
	tab.click("Tail")
	tab.seeOffsets(199, 150)
	tab.click("message 199.")
	c.send("events", 0, numbered(200, 203)...)
	tab.seeOffsets(202, 150)
	tab.see("--from 199 --count 1")
	c.send("events", 0, numbered(203, 5000)...)
	tab.see("message 4999.", "Not shown")
	tab.click("Stop tailing")
	tab.seeOffsets(4950, 4999)
}

func TestContentsAndNamesStayText(t *testing.T) {
	const markup = `<img src="/planted" onerror="document.title='ran'"><script>document.title='ran'</script>`
	c := start(t, quire.NewAllInOne(t))
	c.create("events", 1)
	c.send("events", 0,
		client.Message{Key: []byte(markup), Value: []byte(markup), Headers: []client.Header{{Key: markup, Value: []byte(markup)}}},
		client.Message{Value: []byte("\x1b[2J\u202egnp.exe\x00\nnext line")},
		client.Message{Key: []byte{}, Value: []byte{0xff, 0xfe, 0, 1}},
		client.Message{Timestamp: time.UnixMilli(math.MaxInt64), Headers: make([]client.Header, 1000)},
		client.Message{Value: bytes.Repeat([]byte("é"), 4<<20)},
		client.Message{Value: []byte(`{"id":9007199254740993}`)},
	)
	tab := openTab(t, c.console()+browser)
	tab.seeRow("0", markup)
	tab.seeRow("1", `\u001b[2J\u202egnp.exe\u0000\nnext line`)
	tab.seeRow("2", "empty", "hex", "ff fe 00 01")
	tab.seeRow("3", "null")
	tab.seeRow("4", "ééé…", "8 MiB")
	tab.seeRow("5", "9007199254740993")
	tab.screenshot("contents")
	tab.until(`[...document.querySelectorAll('details')].every((d) => d.open = true)`)
	tab.see("Header "+markup, "and 984 more headers", "9223372036854775807 ms", "the first 4,096 of 8,388,608 bytes")
	tab.until(`document.documentElement.scrollWidth <= innerWidth`)
	tab.wantRepliesUnder(16 << 10)
	tab.screenshot("details")

	inert := func() {
		t.Helper()
		if evaluate[bool](tab, `document.querySelector('main img, main script') !== null || document.title === 'ran'`) {
			t.Error("text was taken for markup")
		}
	}
	inert()
	tab.allow("status of 400")
	tab.submit("[name=from]", markup)
	tab.see(`Cannot seek to "<img src=`)
	inert()
	tab.visit("#/topics")
	tab.submit("[name=filter]", markup)
	tab.see("No topic matches")
	inert()
	tab.allow("TrustedHTML")
	if refusal := evaluate[string](tab, `try { document.body.innerHTML = '<b>'; '' } catch (e) { e.message }`); !strings.Contains(refusal, "TrustedHTML") {
		t.Errorf("the policy lets a string become markup: %q", refusal)
	}
}

// A restore starts an era, which is the high bits of new offsets. From the eighth on they do not fit a Number.
func TestGapsAreShownAndOffsetsKeepEveryDigit(t *testing.T) {
	c := start(t, quire.NewCluster(t, 1, 1, 1))
	c.create("events", 1)
	c.send("events", 0, numbered(0, 100)...)

	data, _, err := c.client.Backup(t.Context())
	testkit.Check(t, err)
	state, err := meta.DecodeBackup(data)
	testkit.Check(t, err)
	state.Cluster().Sequence += 100 << meta.EraShift
	data, err = meta.EncodeBackup(state.Snapshot())
	testkit.Check(t, err)
	backup := filepath.Join(t.TempDir(), "backup")
	testkit.Check(t, os.WriteFile(backup, data, 0o600))
	c.Metastore[0].Kill()
	restored := quire.NewNode(t, "metastore", "--id", "r1", "--restore", backup, "--listen", c.Metastore[0].Addr)
	restored.Start()
	restored.AwaitReady()
	c.Command(t, "cluster", "status", "--wait").Output()
	last := c.send("events", 0, numbered(100, 160)...)
	if last < 1<<53 {
		t.Fatalf("offset %d fits a Number", last)
	}
	gap := fmt.Sprintf("100 to %d", last-60)

	tab := openTab(t, c.console())
	tab.seeRow("events", "1 partition with gaps", "160")
	tab.click("events")
	tab.seeRow("0", "1 gap", fmt.Sprint(last+1))
	tab.visit("#/topics/events/partitions/0", gap, "restored from a backup")
	tab.click("Browse messages")
	tab.seeOffsets(last-49, last)
	tab.click("Earlier")
	tab.seeOffsets(61, last-50)
	tab.see("Offsets " + gap)
	tab.submit("[name=from]", "95")
	tab.seeOffsets(95, last-16)
	tab.screenshot("gap")
	tab.submit("[name=from]", fmt.Sprint(last-2))
	tab.seeOffsets(last-2, last)
	tab.click("Tail")
	tab.seeOffsets(last, last-49)
	c.send("events", 0, numbered(160, 161)...)
	tab.seeOffsets(last+1, last-49)
	tab.until(`document.querySelectorAll('tbody tr').length === 51`)
}
