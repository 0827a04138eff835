// Package tokens creates, lists and revokes access tokens. Package access checks them.
//
// A revocation is confirmed only once every live broker knows of it, and the bookies have recorded it. Restoring an
// older backup then cannot undo it, and a broker that is cut off from the metastore learns of it from the bookies.
package tokens

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// A Service serves the calls that administer tokens. Every field is required.
type Service struct {
	Mirror *meta.Mirror
	Router *route.Router
	// Bookies has the connections to the bookies.
	Bookies *rpc.Pool
}

// Create records a token. Other brokers look it up when they first meet it.
func (s *Service) Create(ctx context.Context, t *brokerapi.Token, hash []byte) (*brokerapi.Token, error) {
	if t == nil {
		return nil, fault.NoRequest()
	}
	token := &metaapi.Token{
		Hash: hex.EncodeToString(hash), Name: t.Name,
		Produce: t.Produce, Consume: t.Consume, Admin: t.Admin, ProduceRate: t.ProduceRate, ConsumeRate: t.ConsumeRate,
		ProduceNames: t.ProduceNames, ConsumeNames: t.ConsumeNames, AdminNames: t.AdminNames,
	}
	cat := catalog.New(s.Mirror)
	_, err := cat.Change(ctx, meta.Subject("token", t.Name), func() (_ *metaapi.Command, err *fault.Error) {
		if len(t.ProduceNames)+len(t.ConsumeNames)+len(t.AdminNames) > 0 {
			err = cat.RequireFormat(2, "a right on an exact name")
		}
		return &metaapi.Command{CreateToken: &metaapi.CreateToken{Token: token}}, err
	})
	if err != nil {
		return nil, err
	}
	s.Mirror.View(func(state *meta.State) { token = cmp.Or(state.Token(token.Hash), token) })
	return publicToken(token), nil
}

func publicToken(t *metaapi.Token) *brokerapi.Token {
	return &brokerapi.Token{
		Name: t.Name, ID: t.ID, Revoked: t.Revoked,
		Produce: t.Produce, Consume: t.Consume, Admin: t.Admin, ProduceRate: t.ProduceRate, ConsumeRate: t.ConsumeRate,
		ProduceNames: t.ProduceNames, ConsumeNames: t.ConsumeNames, AdminNames: t.AdminNames,
	}
}

// List lists the tokens. It fails without the metastore, since an operator who
// revoked tokens by an old list would miss some.
func (s *Service) List(ctx context.Context) ([]*brokerapi.Token, error) {
	if !catalog.New(s.Mirror).Refresh(ctx) {
		return nil, fault.NoMetastore()
	}
	tokens := []*brokerapi.Token{}
	s.Mirror.View(func(state *meta.State) {
		for _, t := range state.Tokens() {
			// A record without a name only bars a hash.
			if t.Name != "" {
				tokens = append(tokens, publicToken(t))
			}
		}
	})
	return tokens, nil
}

// Revoke revokes a token, and waits until the bookies and every live broker know.
func (s *Service) Revoke(ctx context.Context, name string, id int64) error {
	_, err := catalog.New(s.Mirror).Change(ctx, meta.Subject("token", name), func() (*metaapi.Command, *fault.Error) {
		tokens := s.named(name, id)
		if len(tokens) == 0 {
			// The error leaves the name out, since it may be a secret that was given by mistake.
			return nil, fault.New(fault.TokenNotFound, "no token has that name")
		}
		return &metaapi.Command{RevokeToken: &metaapi.RevokeToken{Hash: tokens[len(tokens)-1].Hash}}, nil
	})
	if err != nil {
		return err
	}
	// A retry without an id cannot tell which token of this name its first try revoked, so it records them all.
	var unrecorded error
	for _, token := range s.named(name, id) {
		if token.Revoked && unrecorded == nil {
			unrecorded = s.recordAtBookies(ctx, token.Hash)
		}
	}
	// These calls are the broker's own, since the caller may just have revoked its own token.
	if behind := s.refreshBrokers(rpcserver.AsNode(ctx)); len(behind) > 0 {
		return fault.Unknown(fault.New(fault.Unavailable,
			"token %q is revoked, but %s may not know yet", name, strings.Join(behind, ", ")))
	}
	if unrecorded != nil {
		return fault.Unknown(fault.New(fault.Unavailable,
			"token %q is revoked, but a restore could undo that and a broker that is cut off may not learn of it; "+
				"revoke it again when the bookies are up: %v",
			name, unrecorded))
	}
	return nil
}

// named returns the tokens of a name, oldest first, or only the one with an id, unless that is 0.
func (s *Service) named(name string, id int64) (tokens []*metaapi.Token) {
	s.Mirror.View(func(state *meta.State) { tokens = state.Tokens() })
	return slices.DeleteFunc(tokens, func(t *metaapi.Token) bool { return t.Name != name || id != 0 && t.ID != id })
}

// recordAtBookies asks every live bookie to keep the hash of a revoked token, and fails unless all have. Of three
// or more bookies one may miss it, and the controller catches that one up.
func (s *Service) recordAtBookies(ctx context.Context, hash string) error {
	bookies := slices.DeleteFunc(s.nodes(metaapi.Role_BOOKIE), func(n *metaapi.Node) bool { return !meta.KeepsRevoked(n) })
	failures := callEach(ctx, bookies, func(ctx context.Context, n *metaapi.Node) error {
		if !n.Live {
			return fmt.Errorf("bookie %s is down", n.Address)
		}
		return bookieapi.NewBookieClient(s.Bookies.Conn(n.Address)).KeepRevoked(ctx, n.ID, []string{hash})
	})
	failures = slices.DeleteFunc(failures, func(err error) bool { return err == nil })
	if len(failures) > 1 || len(failures) == 1 && len(bookies) < 3 {
		return fmt.Errorf("%d of %d bookies have not recorded it: %w", len(failures), len(bookies), failures[0])
	}
	return nil
}

// refreshBrokers makes every live broker refresh its mirror, which listing the tokens does. It returns the addresses of
// those that have neither done so in time nor been declared dead.
func (s *Service) refreshBrokers(ctx context.Context) (behind []string) {
	brokers := s.nodes(metaapi.Role_BROKER)
	errs := callEach(ctx, brokers, func(ctx context.Context, n *metaapi.Node) error {
		var pause backoff.Backoff
		for s.live(n.ID) {
			if _, err := s.Router.Peer(n.Address).ListTokens(ctx); err == nil || !pause.Wait(ctx) {
				return err
			}
		}
		return nil
	})
	for i, err := range errs {
		if err != nil {
			behind = append(behind, brokers[i].Address)
		}
	}
	return behind
}

// callEach calls some nodes at once, for a limited time, and returns the error of each.
func callEach(ctx context.Context, nodes []*metaapi.Node, call func(context.Context, *metaapi.Node) error) []error {
	ctx, cancel := context.WithTimeout(ctx, catalog.CommandTimeout)
	defer cancel()
	errs := make([]error, len(nodes))
	var calls sync.WaitGroup
	for i, n := range nodes {
		calls.Go(func() { errs[i] = call(ctx, n) })
	}
	calls.Wait()
	return errs
}

func (s *Service) nodes(role metaapi.Role) (nodes []*metaapi.Node) {
	s.Mirror.View(func(state *meta.State) { nodes = state.Nodes(role) })
	return nodes
}

func (s *Service) live(id string) (live bool) {
	s.Mirror.View(func(state *meta.State) { live = state.Node(id) != nil && state.Node(id).Live })
	return live
}
