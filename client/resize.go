package client

import (
	"context"
	"errors"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

// A producer has batches of only one layout on their way, and follows a resize in
// three steps:
//
//  1. Its router learns of the new layout. WRONG_LAYOUT brings that about as any
//     failure does: the lane retries, asks for routes, and in the end times out.
//  2. Lanes take no more from the buffer. Each goes on sending what it has, by the
//     old layout, until that is stored or certainly not, and gives the rest back.
//  3. Once every lane is empty, the buffer routes all that it holds by the latest
//     layout, however many have come meanwhile.
//
// So whatever a key has stored by one layout was accepted before all that it
// stores by a later one. A restore that undoes a resize is followed in the same way.

// resizing reports whether the sender is settling the batches of an old layout.
func (s *sender) resizing() bool {
	// At cluster format 1, a resize after a restore may give a layout's number a second meaning.
	return s.router.topic.layout != s.out.topic.layout || s.router.topic.Partitions != s.out.topic.Partitions
}

// recall gives a lane's batches back to the buffer if none can be stored, and
// reports whether the lane is then empty.
func (s *sender) recall(l *lane) bool {
	if s.router.topic.layout <= s.out.topic.layout || l.partition >= s.router.width {
		// A restore has undone the layout, and serves none of its ledgers.
		l.window.Void()
	}
	if recalled := l.window.Recall(); len(recalled) > 0 {
		s.buffer.takeBack(l.partition, recalled)
	}
	if !l.window.Empty() {
		return false
	}
	s.forgive(l)
	return true
}

// followTopic takes up the router's topic, unless old batches have yet to settle.
func (s *sender) followTopic() {
	switch {
	case s.router.topic == s.out.topic:
	case !s.resizing():
		s.out.topic = s.router.topic
		s.buffer.topic.Store(new(s.router.topic))
	case len(s.active) == 0:
		s.changeLayout(s.router.topic)
	default:
		return
	}
	for _, waiter := range s.caughtUp {
		close(waiter)
	}
	s.era, s.caughtUp = s.router.era, nil
}

// learn gives the sender a route, from any goroutine. The channel that it returns is closed
// once messages are routed by that route or a newer one.
func (s *sender) learn(route *brokerapi.Route) <-chan struct{} {
	caughtUp := make(chan struct{})
	s.events.post(func() {
		s.router.merge(route)
		s.caughtUp = append(s.caughtUp, caughtUp)
	})
	return caughtUp
}

func (s *sender) changeLayout(topic Topic) {
	// A removed partition may forget its producers once it is emptied, and a
	// sequence carried on from before would then look like loss. Any partition may have
	// been removed by a layout that this producer never saw.
	restored := s.router.era != s.era
	skipped := restored || topic.layout > s.out.topic.layout+1
	if restored && s.acknowledged {
		s.buffer.noteLoss(errorf(ErrLost, "a restore of topic %q may have lost acknowledged messages", topic.Name))
	}
	s.acknowledged = false
	for _, l := range s.lanes {
		if l != nil && (skipped || l.partition >= topic.Partitions) {
			l.window.Restart()
		}
	}
	s.lanes = append(s.lanes, make([]*lane, max(topic.Partitions-len(s.lanes), 0))...)
	s.out.topic = topic
	s.routeHealth()
	for _, failed := range s.buffer.reroute(topic) {
		s.settled.post(failed)
	}
}

// reconsider is for a message that the topic as known has no place for. It brings
// the producer up to date, and returns an error if the message is still too large, or is invalid.
func (p *Producer) reconsider(ctx context.Context, r *record.Record) error {
	topic := p.Topic()
	if r.Check(limits.MessageBytes) == nil {
		var err error
		if topic, err = p.lookAgain(ctx); err != nil {
			return err
		}
	}
	switch err := r.Check(topic.MaxMessageBytes); {
	case errors.Is(err, record.ErrHeaderKey):
		return errorf(ErrInvalid, "%v", err)
	case err != nil:
		return errorf(ErrTooLarge, "%v in topic %q", err, topic.Name)
	}
	return nil
}

// lookAgain asks for the topic, and returns it once the producer has reached its layout.
func (p *Producer) lookAgain(ctx context.Context) (Topic, error) {
	if err := p.buffer.refused(); err != nil {
		return Topic{}, err
	}
	asking, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.life, cancel)()

	known := p.Topic()
	var route *brokerapi.Route
	err := p.client.call(asking, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		route, err = b.Route(ctx, known.Name, known.ID)
		return err
	})
	if p.life.Err() != nil {
		return Topic{}, errProducerClosed()
	}
	if err != nil {
		return Topic{}, err
	}
	topic := topicFrom(route.Topic)
	if err := checkRoute(topic, route); err != nil {
		return Topic{}, err
	}
	select {
	case <-p.learn(route):
		return topic, p.buffer.refused()
	case <-p.life.Done():
		return Topic{}, errProducerClosed()
	case <-ctx.Done():
		return Topic{}, ctx.Err()
	}
}
