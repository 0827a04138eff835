// Package api_test keeps the promise made to users' code: testdata/api.txt lists every exported name of client and
// quiretest, and all of broker.thrift, and no line of it may change or go. After adding to the API, record that:
//
//	go test ./integration/api -update
package api_test

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"
)

const (
	module  = "github.com/quire-mq/quire/"
	root    = "../.."
	listing = "testdata/api.txt"
)

var update = flag.Bool("update", false, "rewrite "+listing)

func TestTheAPIIsAsListed(t *testing.T) {
	idl, err := os.ReadFile(root + "/broker/broker.thrift")
	if err != nil {
		t.Fatal(err)
	}
	protocol, err := listThrift(string(idl))
	if err != nil {
		t.Fatal(err)
	}
	current := append(listGo(t), protocol...)
	slices.Sort(current)

	text, err := os.ReadFile(listing)
	if err != nil {
		t.Fatal(err)
	}
	promised := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
	broken, added := without(promised, current), without(current, promised)
	if *update {
		if err := os.WriteFile(listing, []byte(strings.Join(current, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	// A break fails even the run that records it, so that none is recorded unseen.
	if len(broken) > 0 {
		t.Errorf("BREAK: these were promised, and are changed or gone:\n%s", strings.Join(broken, "\n"))
	}
	if len(added) > 0 && !*update {
		t.Errorf("these are new; to promise them for ever, run go test ./integration/api -update:\n%s", strings.Join(added, "\n"))
	}
}

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}
