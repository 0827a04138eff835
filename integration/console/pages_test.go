package console

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestAnEmptyClusterSaysWhatToDo(t *testing.T) {
	c := start(t, quire.NewAllInOne(t))
	tab := openTab(t, c.console())
	tab.see("Healthy", c.Brokers[0].Addr, "No topics to show", "quire topic create", "No groups to show")
	tab.screenshot("empty")
	tab.seeNo("Sign out")

	tab.allow("status of 400", "status of 404")
	tab.visit("#/nowhere", "There is no such page")
	tab.visit("#/groups/missing", `Group "missing" does not exist`)
	tab.visit("#/topics/late", `Topic "late" does not exist`)
	c.create("late", 1)
	tab.see("Retention", "7 d")
	tab.click("Browse messages")
	tab.see("This partition holds no messages")
	tab.visit("#/topics/late/partitions/1", "has partitions 0 to 0")

	tab.visit("#/topics", "late")
	tab.allow("net::ERR_")
	c.Kill()
	tab.see("does not answer", "What follows is from", "late")
	tab.screenshot("unanswered")
	c.Start()
	tab.seeNo("does not answer")
}

func TestPagesFollowABusyClusterIntoTrouble(t *testing.T) {
	c := start(t, quire.NewCluster(t, 3, 3, 2))
	c.create("audit", 1)
	c.create("clicks", 12)
	c.create("orders", 6)
	c.send("audit", 0, numbered(0, 1234)...)
	_, err := c.client.SeekGroup(t.Context(), "archiver", "audit", client.AtOffset(34))
	testkit.Check(t, err)
	c.stream("orders", func(float64) float64 { return 500 })
	c.stream("clicks", func(s float64) float64 { return 2000 + 900*math.Sin(s/7) + 400*math.Sin(s/2) })
	c.consume("billing", "billing-1", "orders")
	c.consume("billing", "billing-2", "orders")

	tab := openTab(t, c.console())
	tab.see("Healthy", "2 of 2 live", "3 of 3 live", "Leader")
	tab.seeRow("audit", "Healthy", "1,234")
	tab.seeRow("archiver", "No members", "1,200")
	tab.seeRow("billing", "orders", "2")
	tab.until(`document.querySelectorAll('.chart .reading').length >= ` + map[bool]string{false: "1", true: "30"}[*shots != ""])
	tab.screenshot("busy")

	// The focus outlasts refreshes, and the keyboard alone leads on.
	tab.focus("orders")
	readings := evaluate[int](tab, `document.querySelectorAll('.chart .reading').length`)
	tab.until(fmt.Sprint(`document.querySelectorAll('.chart .reading').length > `, readings))
	tab.press(kb.Enter)
	tab.see("3, quorum 2")
	tab.until(`Math.abs(document.querySelector('.latest')?.textContent - 500) < 100`)
	orders, err := c.client.DescribeTopic(t.Context(), "orders")
	testkit.Check(t, err)
	bookies := []string{c.Bookies[0].Addr, c.Bookies[1].Addr, c.Bookies[2].Addr}
	for _, p := range orders.Partitions {
		tab.seeRow(fmt.Sprint(p.ID), slices.Concat([]string{"Healthy", p.Owner}, bookies)...)
	}
	tab.screenshot("topic")
	tab.click("Browse messages")
	tab.see("customer-")
	tab.screenshot("messages")

	tab.click("Groups")
	tab.click("billing")
	tab.see("billing-1", "billing-2")
	tab.screenshot("group")
	tab.visit("#/groups/archiver")
	tab.seeRow("audit / 0", "34", "1234", "1,200", "the group has no members")
	tab.click("34")
	tab.see("message 34.")
	tab.seeNo("message 33.")

	tab.click("Nodes")
	for _, n := range c.Nodes() {
		tab.seeRow(n.Addr)
	}

	bookie, broker := c.Bookies[1], c.Brokers[1]
	bookie.Kill()
	broker.Kill()
	tab.seeRow(bookie.Addr, "Down", "gone for")
	tab.seeRow(c.Brokers[0].Addr, "Live", "19")
	tab.screenshot("nodes")
	tab.click("Overview")
	tab.see("Degraded", "Bookie "+bookie.Addr+" is down", "Broker "+broker.Addr+" is down", "short of replicas on live bookies")
	tab.seeRow("orders", "6 partitions short of replicas")
	tab.seeRow("billing")
	tab.until(`document.querySelector('.latest')`)
	tab.screenshot("degraded")
	tab.visit("#/topics/audit/partitions/0", c.Brokers[0].Addr, "Short of replicas", bookie.Addr+" down", "0 to 1233")
	tab.screenshot("partition")

	tab.click("Overview")
	tab.do(chromedp.EmulateViewport(390, 720))
	tab.seeRow("billing")
	tab.until(`document.documentElement.scrollWidth <= 390`)
	tab.screenshot("phone")
	c.Metastore[0].Kill()
	c.Metastore[1].Kill()
	tab.see("Metastore out of reach", "Last seen live")
	tab.seeRow("audit", "1,234")
}

func TestPartitionsThatCannotWorkSayWhy(t *testing.T) {
	c := start(t, quire.NewCluster(t, 1, 1, 1))
	c.create("events", 2)
	c.send("events", 0, numbered(0, 3)...)
	_, err := c.client.SeekGroup(t.Context(), "readers", "events", client.Earliest())
	testkit.Check(t, err)
	tab := openTab(t, c.console(), "net::ERR_", "status of 503")
	tab.seeRow("events", "Healthy")

	c.Bookies[0].Kill()
	tab.seeRow("events", "2 partitions taking no writes")
	// A new owner cannot recover the ledgers.
	c.Brokers[0].Kill()
	c.Brokers[0].Start()
	tab.see("No bookie is live")
	tab.seeRow("events", "2 partitions not served")
	tab.seeRow("readers", "2 partitions not served")
	tab.screenshot("down")
	tab.visit("#/topics/events?troubled=on")
	tab.seeRow("1", "Not served")
	tab.screenshot("down-topic")
	tab.click("Browse messages")
	tab.see("Trying again")
	c.Bookies[0].Start()
	tab.see("message 2.")
}

func TestTenThousandPartitionsArePagedAndFiltered(t *testing.T) {
	c := start(t, quire.NewAllInOne(t))
	c.create("wide", 10_000)
	c.send("wide", 9876, numbered(0, 7)...)
	_, err := c.client.SeekGroup(t.Context(), "readers", "wide", client.Earliest())
	testkit.Check(t, err)
	for i := range 20 {
		c.create(fmt.Sprint("narrow-", i), 1)
	}

	tab := openTab(t, c.console())
	tab.click("All topics")
	tab.click("Next")
	tab.seeRow("wide", "Healthy", "10,000", "7")
	tab.click("wide")
	tab.see("Page 1 of 200, 10,000 partitions")
	tab.focus("Next")
	for _, page := range []string{"Page 2 of", "Page 3 of"} {
		tab.until(`document.activeElement.textContent === 'Next'`)
		tab.press(kb.Enter)
		tab.see(page)
	}
	tab.click("Last")
	tab.seeRow("9999")
	tab.reload()
	tab.seeRow("9999")
	tab.until(`document.querySelectorAll('tbody tr').length === 50`)
	tab.screenshot("wide")

	tab.submit("[name=filter]", "9876")
	tab.until(`document.querySelectorAll('tbody tr').length === 1`)
	tab.click("7")
	tab.see("message 6.")
	tab.visit("#/topics/wide?troubled=on", "No partition matches")

	tab.click("Groups")
	tab.seeRow("readers", "Open it to measure it")
	tab.click("readers")
	tab.seeRow("wide / 0")
	tab.click("Most lag first")
	tab.seeRow("wide / 9876", "the group has no members")
	tab.wantRepliesUnder(32 << 10)
}

func TestAnyOfManyGroupsCanBeReached(t *testing.T) {
	c := start(t, quire.NewCluster(t, 1, 1, 1))
	pool := rpc.NewPool(nil, testkit.Timeout)
	defer pool.Close()
	var commands []*metaapi.Command
	for i := range 12_000 {
		commands = append(commands, &metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: fmt.Sprintf("g-%05d", i)}})
	}
	testkit.Must(metaapi.NewMetastoreClient(pool.Conn(c.Metastore[0].Addr)).Propose(t.Context(), "", commands))(t)

	tab := openTab(t, c.console())
	tab.click("All groups")
	tab.seeRow("g-00019")
	tab.click("Next")
	tab.seeRow("g-00020")
	tab.screenshot("many-groups")
	tab.submit("[name=filter]", "11999")
	tab.seeRow("g-11999")
	tab.until(`location.hash.includes('after=g-09999')`)
	tab.submit("[name=filter]", "00007")
	tab.seeRow("g-00007")
	tab.see("Searched up to g-04999")
	tab.click("Next")
	tab.see("No more groups match")
	tab.visit("#/groups", "g-00000")
	tab.submit("[name=prefix]", "g-0777")
	tab.seeRow("g-07779")
	tab.until(`document.querySelectorAll('tbody tr').length === 10`)
	tab.wantRepliesUnder(32 << 10)
}
