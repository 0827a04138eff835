package client

import (
	"context"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

const (
	// The pause between refreshes is an eighth of the time for which they have
	// been wanted, within these bounds, so it adds little to any failover.
	shortestRefresh = 5 * time.Millisecond
	longestRefresh  = 200 * time.Millisecond
	// A route names every partition, and all may fail at once, so the pauses before
	// refreshes and retries are at least this for each.
	pausePerPartition = 20 * time.Microsecond

	// A partition whose owner's address fails this many times in a row is
	// reached through another broker for the length of a detour.
	maxStrikes = 4
	detour     = 5 * time.Second
)

// A router knows who owns the partitions of one topic, which it pins by id. It
// belongs to the goroutine that empties its mailbox, and never blocks.
type router struct {
	client *Client
	events *mailbox[func()]
	// topic follows resizes. Its layout goes back only when era rises, at a restore.
	topic Topic
	era   int64
	// owners is indexed by partition, includes those removed, and never shrinks.
	owners []*brokerapi.Owner
	// width is how many of those the topic has. A restore has undone the rest.
	width int
	// gone is set once the topic has been deleted, or the token revoked.
	gone error
	// paced says that the client's token has a rate for producing.
	paced bool

	wanted                 bool
	wantedSince, lastRound time.Time
	round                  int
	asking                 map[string]bool

	// gateway is the broker that forwards calls, as picked at gatewayTime.
	gateway     string
	gatewayTime time.Time
	gatewayTurn int
}

// A path is where a partition's calls are sent.
type path struct {
	addr   string
	direct bool
}

// A course is what a router remembers of one partition's calls.
type course struct {
	partition   int
	epoch       int64
	strikes     int
	detourUntil time.Time
}

// route asks for a topic by name.
func (c *Client) route(ctx context.Context, call caller, topic string) (*brokerapi.Route, error) {
	if err := checkTopicName(topic); err != nil {
		return nil, err
	}
	var route *brokerapi.Route
	err := call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		route, err = b.Route(ctx, topic, 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	c.brokers.learn(route.Brokers)
	return route, nil
}

func (c *Client) newRouter(ctx context.Context, topic string, events *mailbox[func()]) (*router, error) {
	route, err := c.route(ctx, c.call, topic)
	if err != nil {
		return nil, err
	}
	r := &router{
		client: c, events: events, topic: topicFrom(route.Topic), owners: route.Owners, paced: route.ProduceRate > 0, asking: make(map[string]bool),
	}
	if err := checkRoute(r.topic, route); err != nil {
		return nil, err
	}
	r.era, r.width = eraOf(route), len(route.Owners)
	return r, nil
}

// moved reports whether the partition has changed owner since it was last asked.
func (r *router) moved(c *course) bool {
	epoch := r.owners[c.partition].Epoch
	if epoch == c.epoch {
		return false
	}
	*c = course{partition: c.partition, epoch: epoch}
	return true
}

// path says where to send a partition's calls. It reports false for the moment
// that it takes to try an owner's address for the first time.
func (r *router) path(c *course, now time.Time) (path, bool) {
	if owner := r.owners[c.partition].Address; owner != "" && !now.Before(c.detourUntil) {
		if reach := r.client.brokers.reach(owner, now); reach != unreachable {
			return path{owner, true}, reach == reachable
		}
	}
	if !now.Equal(r.gatewayTime) {
		r.gateway, r.gatewayTime = r.client.brokers.pick(r.gatewayTurn, now), now
	}
	return path{r.gateway, false}, true
}

// report notes how a partition's call along a path ended.
func (r *router) report(c *course, via path, err error, now time.Time) {
	switch {
	case err == nil || !misrouted(err):
		if via.direct {
			c.strikes = 0
		}
	case via.direct:
		if c.strikes++; c.strikes >= maxStrikes {
			c.detourUntil = now.Add(detour)
		}
	case via.addr == r.gateway:
		r.gateway, r.gatewayTime = "", time.Time{}
		r.gatewayTurn++
	}
}

// doubt asks for a refresh. However many partitions doubt, there is one.
func (r *router) doubt() { r.wanted = true }

func (r *router) leastPause() time.Duration {
	return min(time.Duration(len(r.owners))*pausePerPartition, longestRefresh)
}

// refresh asks for routes if they are wanted and it is time to. It returns when
// to call it again.
func (r *router) refresh(now time.Time) time.Time {
	if !r.wanted || r.gone != nil {
		return now.Add(tick)
	}
	if now.Sub(r.lastRound) > 2*longestRefresh {
		r.wantedSince = now
	}
	pause := min(max(now.Sub(r.wantedSince)/8, shortestRefresh, r.leastPause()), longestRefresh)
	if due := r.lastRound.Add(pause); now.Before(due) {
		return due
	}
	r.wanted, r.lastRound = false, now

	// Any one broker may be frozen or out of touch, so a second is asked too,
	// and a different one each time.
	first := r.client.brokers.pick(0, now)
	r.round++
	second := r.client.brokers.pick(r.round, now)
	if second == first {
		r.round++
		second = r.client.brokers.pick(r.round, now)
	}
	r.ask(first, true, now)
	if second != first {
		r.ask(second, false, now)
	}
	return now.Add(pause)
}

// ask asks one broker for the route. Only a trusted one can declare the topic gone.
func (r *router) ask(addr string, trusted bool, now time.Time) {
	if r.asking[addr] {
		r.client.brokers.suspect(addr, now)
		return
	}
	r.asking[addr] = true
	var result brokerapi.BrokerRouteResult
	r.client.pool.Conn(addr).Go("route", &brokerapi.BrokerRouteArgs{Topic: r.topic.Name, TopicID: r.topic.ID}, &result, func(err error) {
		r.client.brokers.report(addr, err)
		r.events.post(func() {
			delete(r.asking, addr)
			switch {
			case err != nil:
			case result.Success != nil:
				r.merge(result.Success)
			case trusted && result.Error != nil && result.Error.Code == brokerapi.ErrorCode_TOPIC_NOT_FOUND:
				r.gone = errorf(ErrTopicNotFound, "topic %q has been deleted", r.topic.Name)
			case trusted && result.Error != nil && denied(result.Error):
				// A broker may hang up on a stranger's large request without a word.
				r.gone = public(result.Error)
			}
		})
	})
}

// merge takes from a route whatever is newer than what is known.
func (r *router) merge(route *brokerapi.Route) {
	if !route.OutOfTouch {
		r.client.brokers.learn(route.Brokers)
	}
	topic := topicFrom(route.Topic)
	if checkRoute(topic, route) != nil {
		return
	}
	switch era := eraOf(route); {
	case era < r.era:
		return
	case era > r.era:
		// Nothing that was learned before a restore holds after it.
		r.era, r.topic, r.width = era, topic, 0
		for _, ours := range r.owners {
			*ours = brokerapi.Owner{}
		}
	}
	r.width = max(r.width, len(route.Owners))
	current := topic.layout >= r.topic.layout && !route.OutOfTouch
	if current || topic.layout > r.topic.layout {
		r.topic = topic
	}
	for i, theirs := range route.Owners {
		if i == len(r.owners) {
			r.owners = append(r.owners, theirs)
		} else if ours := r.owners[i]; theirs.Epoch > ours.Epoch || theirs.Epoch == ours.Epoch && current {
			*ours = *theirs
		}
	}
}

// eraOf returns the era of a route that has been checked. A restore raises every partition's
// epoch to its era, and no resize takes the first partition away.
func eraOf(route *brokerapi.Route) int64 { return route.Owners[0].Epoch >> limits.EraShift }

// hopeless reports whether no retry can help a partition's call. A partition that a resize
// added is unknown to the brokers after a restore to before that, as a route will soon show.
func (r *router) hopeless(partition int, err error) bool {
	mayBeUndone := partition >= r.width || partition > 0 && r.topic.layout > 1
	return hopeless(err) && (!mayBeUndone || !refusedWith(err, brokerapi.ErrorCode_INVALID))
}

func checkRoute(topic Topic, route *brokerapi.Route) error {
	if topic.Partitions < 1 || len(route.Owners) < topic.Partitions {
		return errorf(ErrUnavailable, "the route to topic %q has %d of its %d partitions", topic.Name, len(route.Owners), topic.Partitions)
	}
	return nil
}
