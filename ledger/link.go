package ledger

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	// A bookie may owe this broker backlogBytes of confirmations, for
	// backlogTime. The broker admits less than that at a time, so only a bookie
	// that lags behind its quorum meets the first bound.
	backlogBytes = 56 << 20
	backlogTime  = 5 * time.Second

	// requestBytes is where a request is cut, so that the bookie can begin on
	// it while the next arrives.
	requestBytes = 1 << 20
	// parcelOverhead stands for what an entry costs beside its data.
	parcelOverhead = 128
)

var errBacklog = errors.New("it has fallen too far behind")

// A link carries the appends of all this broker's ledgers to one run of one
// bookie, so that many quiet ledgers cost as little as one busy one.
type link struct {
	client *Client
	member metaapi.Member

	mu       sync.Mutex
	queue    []parcel
	backlog  int
	flushing bool
}

// A parcel is an entry on its way to one member of its write set.
type parcel struct {
	entry  *bookieapi.Entry
	writer *Writer
	member int
}

func (p parcel) size() int { return len(p.entry.Data) + parcelOverhead }

// linkTo is called with c.mu held. A link to an earlier run lives on only in
// the writers that have it.
func (c *Client) linkTo(member metaapi.Member) *link {
	l := c.links[member.Bookie]
	if l == nil || l.member != member {
		l = &link{client: c, member: member}
		c.links[member.Bookie] = l
	}
	return l
}

// Backlog returns the bytes of the entries that bookies have yet to confirm,
// counted once for each bookie.
func (c *Client) Backlog() (bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.links {
		l.mu.Lock()
		bytes += l.backlog
		l.mu.Unlock()
	}
	return bytes
}

// offer queues a parcel, unless the backlog is full.
func (l *link) offer(p parcel) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.backlog+p.size() > backlogBytes {
		return false
	}
	l.backlog += p.size()
	l.queue = append(l.queue, p)
	if !l.flushing {
		l.flushing = true
		l.client.wg.Go(l.flush)
	}
	return true
}

func (l *link) flush() {
	for {
		l.mu.Lock()
		queue := l.queue
		l.queue, l.flushing = nil, len(queue) > 0
		l.mu.Unlock()
		if len(queue) == 0 {
			return
		}
		for len(queue) > 0 {
			n, size := 0, 0
			for n < len(queue) && size < requestBytes {
				size += queue[n].size()
				n++
			}
			l.send(queue[:n], size)
			queue = queue[n:]
		}
	}
}

func (l *link) send(parcels []parcel, size int) {
	addr, err := l.client.address(l.member.Bookie)
	if err != nil {
		l.settle(parcels, size, nil, err)
		return
	}
	request := &bookieapi.AppendRequest{Bookie: l.member.Bookie, Run: l.member.Run, Entries: make([]*bookieapi.Entry, len(parcels))}
	for i, p := range parcels {
		request.Entries[i] = p.entry
	}
	conn := l.client.appends.Conn(addr)
	// Only closing the connection frees what is queued on it.
	limit := l.client.speedup.Shorten(backlogTime)
	overdue := time.AfterFunc(limit, func() { conn.Abort(fmt.Errorf("%s: %w", addr, errBacklog)) })
	var result bookieapi.BookieAppendResult
	conn.Go("append", &bookieapi.BookieAppendArgs{Request: request}, &result, func(err error) {
		overdue.Stop()
		if err == nil && result.Error != nil {
			err = result.Error
		}
		l.settle(parcels, size, result.Success, err)
	})
}

// settle tells the parcels' writers what became of them.
func (l *link) settle(parcels []parcel, size int, refusals []*bookieapi.Refusal, err error) {
	l.mu.Lock()
	l.backlog -= size
	l.mu.Unlock()
	refusal := make(map[int]error, len(refusals))
	for _, r := range refusals {
		refusal[int(r.Entry)] = r.Error
	}
	for i, p := range parcels {
		switch cause, ok := refusal[i]; {
		case err != nil:
			p.writer.drop(p.member, err)
		case ok:
			p.writer.drop(p.member, cause)
		default:
			p.writer.confirm(p.member, p.entry.ID+1)
		}
	}
}
