package group

import (
	"slices"
	"sync"
)

// readers finds the coordinators whose groups read a topic, so that a change to the topic concerns no others. Its zero
// value is empty, and it is safe for concurrent use.
type readers struct {
	mu      sync.Mutex
	byTopic map[int64]map[*coordinator]struct{}
	topics  map[*coordinator][]int64
}

// set replaces a coordinator's topics. With none, the coordinator is forgotten.
func (r *readers) set(c *coordinator, topics []int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Equal(r.topics[c], topics) {
		return
	}
	if r.topics == nil {
		r.byTopic, r.topics = make(map[int64]map[*coordinator]struct{}), make(map[*coordinator][]int64)
	}
	for _, topic := range r.topics[c] {
		delete(r.byTopic[topic], c)
		if len(r.byTopic[topic]) == 0 {
			delete(r.byTopic, topic)
		}
	}
	delete(r.topics, c)
	for _, topic := range topics {
		if r.byTopic[topic] == nil {
			r.byTopic[topic] = make(map[*coordinator]struct{})
		}
		r.byTopic[topic][c] = struct{}{}
		r.topics[c] = topics
	}
}

// each calls visit, which must not block, for the coordinators of a topic.
func (r *readers) each(topic int64, visit func(*coordinator)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for c := range r.byTopic[topic] {
		visit(c)
	}
}
