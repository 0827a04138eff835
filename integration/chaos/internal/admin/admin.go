// Package admin has an operator alter, resize, seek, create and delete things all through a trial, one call at a time,
// and records each change and the state that follows it. Beside that it steers one of the workload's queues. It judges
// nothing.
//
// The operator's calls pass through a proxy, which can deliver them late or twice. The state is read from a backup,
// since that is the one answer which says whether a broker is up to date.
package admin

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/integration/chaos/internal/workload"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/tlsconn"
)

// callTimeout is short, so that faults leave some changes in doubt.
const callTimeout = 5 * time.Second

// An Operator changes one cluster.
type Operator struct {
	log          *history.Recorder
	clientConfig client.Config
	proxy        *proxy
	client       *client.Client
	// The steering of the queue has a proxy and a client of its own.
	steeringProxy *proxy
	steerer       workload.Steerer
	fault         atomic.Pointer[misdelivery]

	stop    context.CancelFunc
	running sync.WaitGroup

	// The goroutine that makes the changes owns these. states holds what it last knew of each object.
	objects []object
	states  map[string]string
	serial  int
}

// New returns an operator, which must be closed.
func New(cluster nemesis.Cluster, log *history.Recorder, seed uint64) (*Operator, error) {
	cfg := cluster.ClientConfig()
	upstream := cfg.Dial
	if cfg.TLS != nil {
		upstream = tlsconn.Dial(upstream, cfg.TLS)
	}
	o := &Operator{
		log: log, clientConfig: cfg, proxy: newProxy(upstream, cluster.ServerTLS()),
		stop: func() {}, states: make(map[string]string),
	}
	cfg.Dial, cfg.Timeout = o.proxy.dial, callTimeout
	var err error
	if o.client, err = client.New(cfg); err != nil {
		return nil, err
	}
	o.objects = objects(o.client)
	o.steeringProxy = newProxy(upstream, cluster.ServerTLS())
	cfg.Dial = o.steeringProxy.dial
	o.steerer = workload.Steerer{Log: log, Random: rand.New(rand.NewPCG(seed, 0))}
	if o.steerer.Client, err = client.New(cfg); err != nil {
		o.client.Close()
		return nil, err
	}
	return o, nil
}

// Start makes what the operator needs in a healthy cluster, and then changes an object at each interval.
func (o *Operator) Start(ctx context.Context, interval, patience time.Duration) error {
	cfg := o.clientConfig
	cfg.Timeout = patience
	setup, err := client.New(cfg)
	if err != nil {
		return err
	}
	defer setup.Close()
	if err := prepare(ctx, setup); err != nil {
		return err
	}
	if err := history.Retry(ctx, patience, o.observe); err != nil {
		return err
	}
	ctx, o.stop = context.WithCancel(ctx)
	o.running.Go(func() {
		for turn := 0; backoff.Sleep(ctx, interval); turn++ {
			o.step(ctx, o.objects[turn%len(o.objects)])
		}
	})
	o.running.Go(func() { o.steer(ctx, interval) })
	return nil
}

// steer steers the queue at each interval. Under a fault, each call is delivered once more after the next turn's.
func (o *Operator) steer(ctx context.Context, interval time.Duration) {
	var late, caught []*call
	o.steerer.Through = func(method string, do func()) {
		if fault := o.fault.Load(); fault == nil {
			do()
		} else if c := o.steeringProxy.catch(method, fault.repeat, do); c != nil {
			caught = append(caught, c)
		}
	}
	for backoff.Sleep(ctx, interval) {
		o.steerer.Turn(ctx, interval)
		for _, c := range late {
			_ = o.steeringProxy.deliver(ctx, c) // The checker finds any harm that it does.
		}
		late, caught = caught, nil
	}
}

// Finish is called once the faults have ended. It ends the changes, and looks at what they have left.
func (o *Operator) Finish(ctx context.Context, patience time.Duration) {
	o.stop()
	o.running.Wait()
	_ = o.log.Await(ctx, patience, "the operator has seen the last state", o.observe) // The history has the outcome.
}

// Close stops the operator.
func (o *Operator) Close() {
	o.stop()
	o.running.Wait()
	o.client.Close()
	o.proxy.close()
	o.steerer.Client.Close()
	o.steeringProxy.close()
}

// step changes an object. Under a fault it then makes two more changes, and the first of those arrives after the
// second.
func (o *Operator) step(ctx context.Context, object object) {
	o.apply(ctx, object, o.next(object))
	if fault := o.fault.Load(); fault != nil {
		first := o.next(object)
		caught := o.proxy.catch(first.method, fault.repeat, func() { o.apply(ctx, object, first) })
		confirmed := o.apply(ctx, object, o.next(object))
		if caught != nil && o.proxy.deliver(ctx, caught) == nil && confirmed {
			fault.delivered(first.method)
		}
	}
	_ = o.observe(ctx) // A later look will do.
}

func (o *Operator) next(object object) change {
	o.serial++
	return object.next(o.states[object.name], o.serial)
}

// apply makes a change, and reports whether it was confirmed.
func (o *Operator) apply(ctx context.Context, object object, c change) bool {
	e := history.Event{Op: history.Change, Start: o.log.Now(), Actor: c.method, Key: object.name, Note: c.state}
	err := c.do(ctx)
	if err == nil {
		o.states[object.name] = c.state
	} else if errors.Is(err, client.ErrTopicExists) || errors.Is(err, client.ErrQueueExists) {
		e.Outcome = history.Failed
	}
	o.log.Record(e, err)
	return err == nil
}

// observe records the state of every object, if a broker is sure of it.
func (o *Operator) observe(ctx context.Context) error {
	began := o.log.Now()
	backup, err := nemesis.CurrentBackup(ctx, o.client)
	if err != nil {
		return err
	}
	state, err := meta.DecodeBackup(backup)
	if err != nil {
		return err
	}
	for _, object := range o.objects {
		o.states[object.name] = object.read(state)
		o.log.Record(history.Event{Op: history.State, Start: began, Key: object.name, Note: o.states[object.name]}, nil)
	}
	return nil
}

// Misdeliver implements nemesis.Operator.
func (o *Operator) Misdeliver(repeat bool) nemesis.Effect {
	m := &misdelivery{operator: o, repeat: repeat}
	o.fault.Store(m)
	return m
}

// A misdelivery is a fault of the operator's calls.
type misdelivery struct {
	operator *Operator
	repeat   bool

	mu sync.Mutex
	// methods lists the calls that a broker has answered after a later change was confirmed.
	methods []string
}

func (m *misdelivery) delivered(method string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.methods = append(m.methods, method)
}

// Confirm waits for as many calls as there are objects.
func (m *misdelivery) Confirm(context.Context) (string, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.methods) < len(m.operator.objects) {
		return "", fmt.Errorf("only %d calls have arrived after a later one", len(m.methods))
	}
	methods := slices.Compact(slices.Sorted(slices.Values(m.methods)))
	return "a broker answered these after later changes: " + strings.Join(methods, ", "), nil
}

// Heal implements nemesis.Effect.
func (m *misdelivery) Heal(context.Context) error {
	m.operator.fault.Store(nil)
	return nil
}
