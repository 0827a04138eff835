package api

import (
	"cmp"
	"context"
	"encoding/hex"
	"slices"
	"strings"
	"sync"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// Authenticate accepts anybody. Callers are checked by the guard in front.
func (h *Handler) Authenticate(context.Context, string) error { return nil }

// CreateToken records a token. Other brokers look it up when they first meet it.
func (h *Handler) CreateToken(ctx context.Context, t *brokerapi.Token, hash []byte) (*brokerapi.Token, error) {
	if t == nil {
		return nil, errNoRequest()
	}
	token := &metaapi.Token{
		Hash: hex.EncodeToString(hash), Name: t.Name,
		Produce: t.Produce, Consume: t.Consume, Admin: t.Admin, ProduceRate: t.ProduceRate, ConsumeRate: t.ConsumeRate,
		ProduceNames: t.ProduceNames, ConsumeNames: t.ConsumeNames, AdminNames: t.AdminNames,
	}
	locator := locator{Handler: h}
	_, err := locator.change(ctx, tokenSubject(t.Name), func() (*metaapi.Command, *fault.Error) {
		var refusal *metaapi.MetaError
		if len(t.ProduceNames)+len(t.ConsumeNames)+len(t.AdminNames) > 0 {
			h.Mirror.View(func(s *meta.State) { refusal = s.Require(2, "a right on an exact name") })
		}
		if refusal != nil {
			return nil, metastoreFault(refusal)
		}
		return &metaapi.Command{CreateToken: &metaapi.CreateToken{Token: token}}, nil
	})
	if err != nil {
		return nil, err
	}
	h.Mirror.View(func(s *meta.State) { token = cmp.Or(s.Token(token.Hash), token) })
	return publicToken(token), nil
}

func publicToken(t *metaapi.Token) *brokerapi.Token {
	return &brokerapi.Token{
		Name: t.Name, ID: t.ID, Revoked: t.Revoked,
		Produce: t.Produce, Consume: t.Consume, Admin: t.Admin, ProduceRate: t.ProduceRate, ConsumeRate: t.ConsumeRate,
		ProduceNames: t.ProduceNames, ConsumeNames: t.ConsumeNames, AdminNames: t.AdminNames,
	}
}

// ListTokens never answers from what the broker last knew: an operator would
// revoke by that list, and miss a token.
func (h *Handler) ListTokens(ctx context.Context) ([]*brokerapi.Token, error) {
	if !h.sync(ctx) {
		return nil, errNoMetastore()
	}
	tokens := []*brokerapi.Token{}
	h.Mirror.View(func(s *meta.State) {
		for _, t := range s.Tokens() {
			// A record without a name only bars a hash.
			if t.Name != "" {
				tokens = append(tokens, publicToken(t))
			}
		}
	})
	return tokens, nil
}

// RevokeToken revokes a token, and waits until the bookies and every live broker know.
func (h *Handler) RevokeToken(ctx context.Context, name string, id int64) error {
	locator := locator{Handler: h}
	_, err := locator.change(ctx, tokenSubject(name), func() (*metaapi.Command, *fault.Error) {
		tokens := h.tokensNamed(name, id)
		if len(tokens) == 0 {
			// What was given is not repeated, since it may be a secret in a name's place.
			return nil, fault.New(fault.TokenNotFound, "no token has that name")
		}
		return &metaapi.Command{RevokeToken: &metaapi.RevokeToken{Hash: tokens[len(tokens)-1].Hash}}, nil
	})
	if err != nil {
		return err
	}
	// A retry without an id cannot tell which of them its first try revoked.
	var unkept error
	for _, token := range h.tokensNamed(name, id) {
		if token.Revoked && unkept == nil {
			unkept = h.tellBookies(ctx, token.Hash)
		}
	}
	// The caller may have revoked its own token.
	if behind := h.catchUp(rpcserver.AsNode(ctx)); len(behind) > 0 {
		return fault.Unknown(fault.New(fault.Unavailable, "token %q is revoked, but %s may not know yet", name, strings.Join(behind, ", ")))
	}
	if unkept != nil {
		return fault.Unknown(fault.New(fault.Unavailable,
			"token %q is revoked, but no bookie has recorded that, so a restore could undo it: %v", name, unkept))
	}
	return nil
}

// tokensNamed returns the tokens of a name, oldest first, or only the one that an id other than 0 pins.
func (h *Handler) tokensNamed(name string, id int64) (tokens []*metaapi.Token) {
	h.Mirror.View(func(s *meta.State) { tokens = s.Tokens() })
	return slices.DeleteFunc(tokens, func(t *metaapi.Token) bool { return t.Name != name || id != 0 && t.ID != id })
}

// catchUp has every live broker make a consistent reading, and returns the
// addresses of those that have neither done so in time nor been taken for dead.
func (h *Handler) catchUp(ctx context.Context) (behind []string) {
	ctx, cancel := context.WithTimeout(ctx, commandTime)
	defer cancel()
	var brokers []*metaapi.Node
	h.Mirror.View(func(s *meta.State) { brokers = s.Nodes(metaapi.Role_BROKER) })
	behind = make([]string, len(brokers))
	var calls sync.WaitGroup
	for i, n := range brokers {
		calls.Go(func() {
			for pause := (backoff.Backoff{}); h.live(n.ID); {
				if _, err := h.peer(n.Address).ListTokens(ctx); err == nil {
					return
				}
				if !pause.Wait(ctx) {
					behind[i] = n.Address
					return
				}
			}
		})
	}
	calls.Wait()
	return slices.DeleteFunc(behind, func(addr string) bool { return addr == "" })
}

func (h *Handler) live(node string) (live bool) {
	h.Mirror.View(func(s *meta.State) { live = s.Node(node) != nil && s.Node(node).Live })
	return live
}
