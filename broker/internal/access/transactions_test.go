package access

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestAMadeUpTransactionalIDIsOnlyItsTokens(t *testing.T) {
	g := newGuard(t)
	own, other := &metaapi.Token{ID: 1, ProduceNames: []string{"orders"}}, &metaapi.Token{ID: 12, ProduceNames: []string{"orders"}}
	id := ownIDPrefix(own) + "2-abc"
	if err := g.requireTransactor(own, id); err != nil {
		t.Errorf("its own token is refused: %v", err)
	}
	for _, token := range []*metaapi.Token{other, {ID: 1, ConsumeNames: []string{"orders"}}} {
		if g.requireTransactor(token, id) == nil {
			t.Errorf("%v may use %s", token, id)
		}
	}
}
