package e2e

import (
	"strings"
	"testing"
	"unicode"
)

func TestEscapeSequencesReachTheTerminalOnlyAsRawMessages(t *testing.T) {
	t.Parallel()
	const trick = "\x1bc\a\u009b2J"
	wantInert := func(text, spelt string) {
		t.Helper()
		if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && unicode.IsControl(r) }) || !strings.Contains(text, spelt) {
			t.Errorf("want %s and no control character in %q", spelt, text)
		}
	}
	const inText, inJSON = `\x1bc\a\u009b2J`, `\u001bc\u0007\u009b2J`

	c := quire.NewCluster(t, 1, 1, 1).Start()
	c.Command(t, "topic", "create", "t", "--replicas", "1").Output()
	c.Command(t, "produce", "t").Input(trick + "\n").Output()
	wantText(t, c.Command(t, "consume", "t", "--until-end").Output(), trick+"\n")
	wantInert(c.Command(t, "consume", "t", "--until-end", "--json").Output(), inJSON)
	wantInert(c.Command(t, "produce", "t", "--file", trick).Run().Stderr, inText)
	c.Command(t, "topic", "delete", "t", "--yes").Output()

	// A zone may be any text, and leaves the address on loopback.
	address := "[::1%" + trick + "]:1"
	odd := quire.NewNode(t, "bookie", "--metastore", c.Metastore[0].Addr, "--advertise", address)
	odd.Start()
	odd.Await("it has joined", func() bool {
		_, reason := odd.Get("/readyz")
		return strings.Contains(reason, "has not yet reached")
	})
	wantInert(c.Command(t, "cluster", "status").Output(), inText)
	wantInert(c.Command(t, "cluster", "status", "--json").Output(), inJSON)
	wantInert(c.Command(t, "cluster", "drain", address).Output(), inText)
	wantInert(c.Metastore[0].Stderr(), inText)
}
