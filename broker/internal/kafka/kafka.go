// Package kafka serves Kafka's protocol. It holds only what is particular to that, and passes every call to an
// access.Guard. docs/reference/kafka.md says what clients can expect of it.
//
// This file takes a request from its frame to its handler, which apis.go names. layout.go checks the frame first, so
// that decoding it takes bounded memory. A request that is malformed, or that the broker has not advertised, ends its
// connection, since Kafka's protocol has no other way to refuse it.
package kafka

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/rpc/wire"
	"github.com/quire-mq/quire/internal/telemetry"
)

// Config is what a broker gives its adapter. Only Metrics may be nil.
type Config struct {
	Guard *access.Guard
	// Mirror is for what any client may know: the brokers, and the owners of the topics that the guard has shown it.
	Mirror *meta.Mirror
	// Broker is this broker's id.
	Broker string
	// Secure says that the port has TLS, and so that clients must show a token.
	Secure           bool
	AutoCreateTopics bool
	DefaultReplicas  int32

	Timer   telemetry.RequestTimer
	Metrics prometheus.Registerer
	Logger  *slog.Logger
}

// An Adapter serves the connections of Kafka clients.
type Adapter struct {
	Config
	gapsCrossed prometheus.Counter
}

// New returns an adapter.
func New(cfg Config) *Adapter {
	return &Adapter{cfg, promauto.With(cfg.Metrics).NewCounter(prometheus.CounterOpts{
		Name: "quire_broker_kafka_gaps_total",
		Help: "Gaps that Kafka clients have been taken past, which their protocol cannot tell them of.",
	})}
}

// Accept returns the protocol for a connection whose first frame is a Kafka request, or else nil.
func (a *Adapter) Accept(first []byte, from net.Addr) rpcserver.Protocol {
	// A Thrift message begins with 0x80, and no API key is that high.
	if _, _, ok := readHeader(first); !ok || first[0] != 0 {
		return nil
	}
	host, _, _ := net.SplitHostPort(from.String())
	c := &connection{Adapter: a, host: host}
	a.Mirror.View(func(s *meta.State) { c.latestTransaction = s.Cluster().Sequence })
	return c
}

// A connection is one client's. Only requests that are served one at a time may change it.
type connection struct {
	*Adapter
	host string
	sasl saslState
	// gaps has the gaps that the last fetch began at, and the offset at which each ends.
	gaps map[gapStart]int64
	// latestTransaction is the highest number of a transaction that the connection may end without raising the epoch.
	latestTransaction int64
}

type header struct {
	key           kmsg.Key
	version       int16
	correlationID int32
	clientID      string
}

// readHeader reads the part of a request's header that every version has.
func readHeader(frame []byte) (_ header, rest []byte, ok bool) {
	const fixedSize = 10
	if len(frame) < fixedSize {
		return header{}, nil, false
	}
	int16At := func(at int) int16 { return int16(binary.BigEndian.Uint16(frame[at:])) }
	end := fixedSize + max(int(int16At(8)), 0)
	if end > len(frame) {
		return header{}, nil, false
	}
	h := header{kmsg.Key(int16At(0)), int16At(2), int32(binary.BigEndian.Uint32(frame[4:])), string(frame[fixedSize:end])}
	return h, frame[end:], true
}

// A call is one request of a connection.
type call struct {
	*connection
	header
	// lookup finds topics with the caller's rights. It is nil for a request that needs no token.
	lookup *access.Lookup
}

// A handler serves a decoded request, and appends the body of its response to out. An error ends the connection.
type handler func(c *call, ctx context.Context, request kmsg.Request, out *wire.Encoder) error

var (
	// errNoResponse is a handler's way to say that its request gets none.
	errNoResponse = errors.New("the request gets no response")
	errNotJoined  = errors.New("the broker has no Kafka id: it has yet to join, or the cluster's format is 1")
)

// Decode implements rpcserver.Protocol.
func (c *connection) Decode(frame []byte, quota wire.ElementQuota) (rpcserver.Call, error) {
	if c.sasl.bare {
		serve := func(ctx context.Context) (net.Buffers, error) { return c.serveBareSASL(ctx, frame) }
		return rpcserver.Call{Serve: serve}, nil
	}
	h, rest, ok := readHeader(frame)
	if !ok {
		return rpcserver.Call{}, errors.New("a Kafka request has a malformed header")
	}
	api, request, err := decode(h, rest, quota)
	if err != nil {
		c.Logger.Warn("closing a Kafka client's connection",
			"from", c.host, "client_id", printable(h.clientID), "reason", err)
		return rpcserver.Call{}, err
	}
	serve := func(ctx context.Context) (net.Buffers, error) {
		return (&call{connection: c, header: h}).serve(ctx, api, request)
	}
	return rpcserver.Call{Pipelined: h.key == kmsg.Produce, Bulky: api.bulky, Waits: api.waits, Serve: serve}, nil
}

// decode reads what follows the common part of a request's header.
func decode(h header, rest []byte, quota wire.ElementQuota) (api, kmsg.Request, error) {
	api, ok := apis[h.key]
	switch {
	case h.key == kmsg.ApiVersions && h.version > api.maxVersion:
		// The client is told which versions there are, in the form of version 0.
		return api, kmsg.NewPtrApiVersionsRequest(), nil
	case !ok || h.version < api.minVersion || h.version > api.maxVersion:
		return api, nil, fmt.Errorf("version %d of request %d (%s) is not supported", h.version, h.key, h.key.Name())
	}
	request := h.key.Request()
	request.SetVersion(h.version)
	body, elements, err := check(rest, api, h.version, request.IsFlexible())
	if err == nil && !quota.ReserveElements(elements) {
		err = errors.New("the server has too many long requests in progress")
	}
	if err == nil {
		err = request.ReadFrom(body)
	}
	if err != nil {
		return api, nil, fmt.Errorf("%s request: %w", h.key.Name(), err)
	}
	return api, request, nil
}

func (c *call) serve(ctx context.Context, api api, request kmsg.Request) (_ net.Buffers, err error) {
	began := time.Now()
	defer func() { c.Timer.WithLabelValues("kafka." + c.key.Name()).Observe(time.Since(began).Seconds()) }()
	if c.key != kmsg.ApiVersions && !c.awaitID(ctx) {
		return nil, errNotJoined
	}
	if !api.needsNoToken {
		if c.lookup, err = c.Guard.NewLookup(ctx); err != nil {
			return nil, err
		}
	}
	out := wire.NewEncoder()
	out.Append(binary.BigEndian.AppendUint32(nil, uint32(c.correlationID)))
	if request.IsFlexible() && c.key != kmsg.ApiVersions {
		out.Append([]byte{0}) // The header has no tagged fields.
	}
	switch err = api.serve(c, ctx, request, out); {
	case errors.Is(err, errNoResponse):
		return nil, nil
	case err != nil && !errors.Is(err, errRefusedToken):
		return nil, err
	}
	frame, _ := out.Frame()
	return frame, err
}

// respond makes a handler of a function that fills in a response.
func respond[Request kmsg.Request, Response kmsg.Response](
	fill func(*call, context.Context, Request, Response) error,
) handler {
	return func(c *call, ctx context.Context, request kmsg.Request, out *wire.Encoder) error {
		response := request.ResponseKind()
		err := fill(c, ctx, request.(Request), response.(Response))
		out.Append(response.AppendTo(nil))
		return err
	}
}
