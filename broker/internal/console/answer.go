package console

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/broker/internal/fault"
)

const (
	// workTime bounds a request, and its wait for a turn.
	workTime = 15 * time.Second
	// ownerTime bounds the wait for one partition's owner.
	ownerTime = 3 * time.Second
)

type failure struct {
	Error string `json:"error"`
}

// answer makes a handler of a function that reads as the bearer of the request's token.
func answer[Reply any](c *Console, read func(context.Context, *http.Request) (Reply, error)) http.HandlerFunc {
	inTurn := func(r *http.Request) (reply Reply, _ error) {
		ctx, cancel := context.WithTimeout(access.Present(r.Context(), bearer(r)), workTime)
		defer cancel()
		// An unknown token is slow to refuse, and must not hold a turn meanwhile.
		if err := c.broker.Authenticate(ctx, bearer(r)); err != nil {
			return reply, err
		}
		if c.turns.Acquire(ctx, 1) != nil {
			return reply, fault.New(fault.Unavailable, "the console is busy")
		}
		defer c.turns.Release(1)
		return read(ctx, r)
	}
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		reply, err := inTurn(r)
		if err == nil {
			_ = json.NewEncoder(w).Encode(reply) // Only the connection can fail.
			return
		}
		status := statusOf(err)
		if status == http.StatusUnauthorized {
			w.Header().Set("WWW-Authenticate", "Bearer")
		}
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(failure{wordsOf(err)})
	}
}

func bearer(r *http.Request) string {
	if scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(secret)
	}
	return ""
}

func statusOf(err error) int {
	if refusal, ok := errors.AsType[*fault.Error](err); ok {
		switch refusal.Code {
		case fault.Unauthenticated:
			return http.StatusUnauthorized
		case fault.Forbidden:
			return http.StatusForbidden
		case fault.TopicNotFound, fault.GroupNotFound, fault.QueueNotFound:
			return http.StatusNotFound
		case fault.Invalid, fault.OffsetOutOfRange:
			return http.StatusBadRequest
		}
	}
	return http.StatusServiceUnavailable
}

func wordsOf(err error) string {
	if refusal, ok := errors.AsType[*fault.Error](err); ok {
		return refusal.Message
	}
	return err.Error()
}
