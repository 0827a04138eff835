package transactor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/producer"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// maxResolved bounds the outcomes that a pool remembers.
const maxResolved = 1000

// A Pool makes one client's transactors, and keeps anonymous ones for reuse. It is safe for concurrent use.
type Pool struct {
	client *conn.Client
	// defaults is for the anonymous transactors' producers.
	defaults producer.Config

	mu sync.Mutex
	// idle has the anonymous transactors that are not running, the most recently used last.
	idle []*Transactor
	// resolved has the outcomes that were reported as unknown and that a transactor has since learned, the oldest first.
	// The cluster forgets each at that transactor's next commit.
	resolved []resolution
}

type resolution struct {
	id        string
	committed bool
}

// NewPool returns a pool that has no transactors yet.
func NewPool(c *conn.Client, defaults producer.Config) *Pool {
	return &Pool{client: c, defaults: defaults}
}

// New returns a transactor that has taken its id.
func (p *Pool) New(ctx context.Context, cfg Config) (*Transactor, error) {
	t := p.newTransactor(cfg)
	return t, t.prepare(ctx)
}

// Run is Transactor.Run on an anonymous transactor. It makes one only if all the others are running.
func (p *Pool) Run(ctx context.Context, f func(*Tx) error) error {
	t := p.take()
	defer p.put(t)
	return t.Run(ctx, f)
}

func (p *Pool) take() *Transactor {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		return p.newTransactor(Config{Producer: p.defaults})
	}
	t := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	return t
}

func (p *Pool) put(t *Transactor) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, t)
}

func (p *Pool) remember(id string, committed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.resolved = append(p.resolved[max(len(p.resolved)+1-maxResolved, 0):], resolution{id, committed})
}

func (p *Pool) recall(id string) (committed, known bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.resolved, func(r resolution) bool { return r.id == id })
	return i >= 0 && p.resolved[i].committed, i >= 0
}

// Resolve aborts a transaction unless it has ended, and reports whether it has committed.
func (p *Pool) Resolve(ctx context.Context, id string) (bool, error) {
	name, err := parseID(id)
	if err != nil {
		return false, err
	}
	var outcome *brokerapi.TransactionOutcome
	err = p.client.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		outcome, err = b.EndTransaction(ctx, &brokerapi.EndTransactionRequest{Transactor: name})
		return err
	})
	if err == nil {
		return outcome.Committed, nil
	}
	if committed, known := p.recall(id); known {
		return committed, nil
	}
	if errors.Is(err, errs.Fenced) || errors.Is(err, errs.TransactorNotFound) {
		err = errs.WrapUnknown(errs.New(errs.TransactorNotFound,
			"the cluster no longer knows how transaction %s ended: %v", id, err))
	}
	return false, err
}

// formatID puts the transactional id last, since that may have any text, and a shell would expand a leading "~".
func formatID(t *brokerapi.Transactor) string {
	return fmt.Sprintf("%d.%d@%s", t.Producer, t.Epoch, t.ID)
}

func parseID(id string) (*brokerapi.Transactor, error) {
	numbers, name, _ := strings.Cut(id, "@")
	first, second, _ := strings.Cut(numbers, ".")
	producerID, producerErr := strconv.ParseUint(first, 10, 63)
	epoch, epochErr := strconv.ParseUint(second, 10, 15)
	if producerErr != nil || epochErr != nil || name == "" {
		return nil, errs.New(errs.Invalid, "%q is not a transaction's id, which is like 1048577.12@billing", id)
	}
	return &brokerapi.Transactor{ID: name, Producer: int64(producerID), Epoch: int16(epoch)}, nil
}
