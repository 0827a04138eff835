package e2e

import (
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

func awaitWarning(p *procs.Process, part string) {
	p.Await("it warns of "+part, func() bool { return strings.Contains(p.Stderr(), part) })
}

// strand makes a topic of one copy that holds the numbers 0 to 2, and kills its
// bookie. The broker is restarted too, since its cache would hide that.
func strand(t *testing.T) (p topic, holder *procs.Node) {
	t.Helper()
	c := quire.NewCluster(t, 1, 2, 1).Start()
	p = topic{t, c, "logs"}
	p.command("topic create", "--replicas", "1").Output()
	p.produce(numbers(0, 3)).Output()
	addr := decode[description](t, p.command("topic describe", "--json").Output()).Partitions[0].Bookies[0]
	holder = c.Bookies[slices.IndexFunc(c.Bookies, func(n *procs.Node) bool { return n.Addr == addr })]
	c.Brokers[0].Kill()
	holder.Kill()
	c.Brokers[0].Start()
	c.Brokers[0].AwaitReady()
	return p, holder
}

func TestConsumeSaysWhyItWaitsAndGoesOnWhenTheOnlyCopyIsBack(t *testing.T) {
	t.Parallel()
	const stranded = "partition 0 of logs"
	p, holder := strand(t)
	waiting := []*procs.Process{p.command("consume", "--until-end").Start(), p.member("--count", "3").Start()}
	for _, consumer := range waiting {
		awaitWarning(consumer, stranded)
	}
	wantParts(t, p.group().Partitions[0].Note, stranded)
	wantError(t, p.command("consume", "--timeout", "5s").Run(), 1, "gave up after 5s", stranded)

	holder.Start()
	for _, consumer := range waiting {
		if result := consumer.Wait(); result.Code != 0 || result.Stdout != numbers(0, 3) || strings.Contains(result.Stderr, "gap") {
			t.Errorf("got %+v", result)
		}
	}
}

func TestConsumeWarnsOfAGapAndCommitsPastIt(t *testing.T) {
	t.Parallel()
	p, holder := strand(t)
	member := p.member("--until-end").Start()
	member.Await("the bookie is forgotten", func() bool { return p.cluster.Command(t, "cluster", "forget", holder.Addr, "--yes").Run().Code == 0 })
	if result := member.Wait(); result.Code != 0 || result.Stdout != "" || !strings.Contains(result.Stderr, `gap in topic "logs" partition 0`) {
		t.Fatalf("got %+v", result)
	}
	past := p.group().Partitions[0]
	if past.End <= 3 || past.Committed != past.End || past.Lag != 0 {
		t.Fatalf("got %+v", past)
	}

	p.produce(numbers(3, 5)).Output()
	wantText(t, wantQuietEnd(t, p.command("consume", "--from", "-2", "--until-end").Start()), numbers(3, 5))
	wantText(t, wantQuietEnd(t, p.member("--until-end").Start()), numbers(3, 5))
	p.seek("--to", "earliest").Output()
	wantParts(t, p.command("group describe").Output(), "2 messages behind")
}

func TestUntilEndSaysThatItWaitsForOtherMembers(t *testing.T) {
	t.Parallel()
	c := quire.NewAllInOne(t).Start()
	// The plan leaves an only partition with its holder, and shares out two.
	for partitions, warning := range map[string]string{"1": "yet to commit", "2": "yet to give this member its partitions"} {
		t.Run(partitions, func(t *testing.T) {
			p := newTopic(t, c, "--partitions", partitions)
			p.produce("a\nb\n", "--partition", "0").Output()
			p.member("--member", "absent", "--session-timeout", "1h", "--count", "1").Output()
			member := p.member("--until-end").Start()
			awaitWarning(member, warning)
			member.Signal(syscall.SIGTERM)
			if result := member.Wait(); result.Code != 0 || result.Stdout != "" {
				t.Errorf("got %+v", result)
			}
			if d := p.group(); len(d.Members) != 1 {
				t.Errorf("it did not leave: %+v", d)
			}
		})
	}
}

func TestConsumeSaysThatAFullServerRefusesIt(t *testing.T) {
	t.Parallel()
	p := newTopic(t, quire.NewAllInOne(t, "--max-connections", "2").Start())
	p.produce(numbers(0, 1)).Output()
	served := p.command("consume").Start()
	served.Await("it is served", func() bool { return served.Stdout() != "" })

	for _, refused := range []*procs.Process{p.command("consume").Start(), p.member().Start()} {
		awaitWarning(refused, "waiting: "+p.cluster.Brokers[0].Addr+": too many connections")
	}
}
