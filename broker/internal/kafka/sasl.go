package kafka

// A Quire token is the password of SASL PLAIN, whose user name is ignored, or the bearer token of OAUTHBEARER.

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc/wire"
)

const (
	plain       = "PLAIN"
	oauthBearer = "OAUTHBEARER"
)

// errRefusedToken ends a connection once its client has been told why.
var errRefusedToken = errors.New("a Kafka client's token has been refused")

type saslState struct {
	// mechanism is set from a handshake until the token has come.
	mechanism string
	// bare says that the token comes in a frame with no header, as it does after version 0 of the handshake.
	bare bool
}

func (c *call) saslHandshake(_ context.Context, r *kmsg.SASLHandshakeRequest, out *kmsg.SASLHandshakeResponse) error {
	// Without TLS there is no mechanism, so that no client sends its token in the clear.
	if c.Secure {
		out.SupportedMechanisms = []string{plain, oauthBearer}
	}
	if slices.Contains(out.SupportedMechanisms, r.Mechanism) {
		c.sasl = saslState{r.Mechanism, r.Version == 0}
	} else {
		out.ErrorCode = unsupportedSASLMechanism
	}
	return nil
}

func (c *call) saslAuthenticate(
	ctx context.Context, r *kmsg.SASLAuthenticateRequest, out *kmsg.SASLAuthenticateResponse,
) error {
	if c.sasl.mechanism == "" {
		out.ErrorCode, out.ErrorMessage = illegalSASLState, new("a handshake must come first")
		return errRefusedToken
	}
	err := c.authenticate(ctx, r.SASLAuthBytes)
	// Clients give up for good at this code, so a broker that cannot tell just ends the connection.
	if f, _ := errors.AsType[*fault.Error](err); fault.Is(f, fault.Unauthenticated) {
		out.ErrorCode, out.ErrorMessage = saslAuthenticationFailed, &f.Message
		return errRefusedToken
	}
	return err
}

func (c *connection) serveBareSASL(ctx context.Context, message []byte) (net.Buffers, error) {
	if err := c.authenticate(ctx, message); err != nil {
		return nil, err
	}
	empty, _ := wire.NewEncoder().Frame()
	return empty, nil
}

func (c *connection) authenticate(ctx context.Context, message []byte) error {
	access.SetToken(netserve.CallerOf(ctx), secretIn(c.sasl.mechanism, string(message)))
	c.sasl = saslState{}
	return c.Guard.CheckToken(ctx)
}

// secretIn returns the secret in a client's first message, or "" if that is malformed.
func secretIn(mechanism, message string) string {
	if mechanism == plain {
		// RFC 4616: an identity to act as, a user name and a password.
		if parts := strings.Split(message, "\x00"); len(parts) == 3 {
			return parts[2]
		}
		return ""
	}
	// RFC 7628: a header, and then pairs of keys and values.
	for pair := range strings.SplitSeq(message, "\x01") {
		value, isAuth := strings.CutPrefix(pair, "auth=")
		if scheme, secret, _ := strings.Cut(value, " "); isAuth && strings.EqualFold(scheme, "Bearer") {
			return strings.TrimSpace(secret)
		}
	}
	return ""
}
