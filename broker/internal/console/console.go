// Package console serves a broker's web console: a page, and the JSON that it polls.
//
// It only reads. Every route first calls the guard, which decides who may see what, and the mirror only adds
// detail to what that has allowed. Every reply is one page of its list. Offsets and ids are JSON strings,
// since JavaScript's numbers have 53 bits.
package console

import (
	"cmp"
	"context"
	"embed"
	"encoding/json"
	"errors"
	"maps"
	"net"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// concurrency bounds the requests being worked on, each of which may unpack a whole batch.
	concurrency = 8
	// requestTimeout bounds a request, including its wait to be one of those.
	requestTimeout = 15 * time.Second
	// ownerTimeout bounds the wait for one partition's owner.
	ownerTimeout = 3 * time.Second
)

// A GapFinder returns what a partition has lost between two offsets.
type GapFinder func(ctx context.Context, key meta.PartitionKey, from, to int64) []*brokerapi.Gap

// A Console is an http.Handler.
type Console struct {
	guard    *access.Guard
	mirror   *meta.Mirror
	clock    *clock.Clock
	findGaps GapFinder

	slots *semaphore.Weighted
	mux   *http.ServeMux
}

// New returns the console of a broker.
func New(guard *access.Guard, mirror *meta.Mirror, clock *clock.Clock, findGaps GapFinder) *Console {
	c := &Console{guard, mirror, clock, findGaps, semaphore.NewWeighted(concurrency), http.NewServeMux()}
	for pattern, handler := range c.routes() {
		c.mux.Handle(pattern, handler)
	}
	return c
}

func (c *Console) routes() map[string]http.HandlerFunc {
	return map[string]http.HandlerFunc{
		"GET /{$}":                serveAsset,
		"GET /assets/{file}":      serveAsset,
		"GET /api/cluster":        serveJSON(c, c.cluster),
		"GET /api/topics":         serveJSON(c, c.topics),
		"GET /api/topics/{topic}": serveJSON(c, c.topic),
		"GET /api/groups":         serveJSON(c, c.groups),
		"GET /api/groups/{group}": serveJSON(c, c.group),
		"GET /api/queues":         serveJSON(c, c.queues),
		"GET /api/queues/{queue}": serveJSON(c, c.queue),

		"GET /api/queues/{queue}/jobs":                            serveJSON(c, c.jobs),
		"GET /api/topics/{topic}/partitions/{partition}":          serveJSON(c, c.partition),
		"GET /api/topics/{topic}/partitions/{partition}/messages": serveJSON(c, c.messages),
	}
}

// Routes lists the patterns served, so that a test can check who may use each.
func (c *Console) Routes() []string { return slices.Sorted(maps.Keys(c.routes())) }

// securityPolicy lets the page load only its own files. It also makes a browser
// refuse to treat any string as markup, should a script ever try.
const securityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

func (c *Console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h := w.Header()
	h.Set("Content-Security-Policy", securityPolicy)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Cross-Origin-Resource-Policy", "same-origin")
	h.Set("Referrer-Policy", "no-referrer")
	h.Set("Cache-Control", "no-store")
	if mayBeDNSRebinding(r) {
		http.Error(w, "without TLS the console answers only to localhost or a loopback address",
			http.StatusMisdirectedRequest)
		return
	}
	c.mux.ServeHTTP(w, r)
}

// mayBeDNSRebinding reports whether a request may come from a web site that has
// pointed its own name at loopback. Without TLS there are no tokens to stop it.
func mayBeDNSRebinding(r *http.Request) bool {
	local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if r.TLS != nil || !ok || !local.IP.IsLoopback() {
		return false
	}
	host := strings.ToLower((&url.URL{Host: r.Host}).Hostname())
	return host != "localhost" && !strings.HasSuffix(host, ".localhost") && !net.ParseIP(host).IsLoopback()
}

//go:embed assets
var assets embed.FS

// contentTypes replaces the system's table, which may be wrong. A browser runs no module that has another type.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8",
	".css":  "text/css; charset=utf-8",
	".js":   "text/javascript; charset=utf-8",
	".svg":  "image/svg+xml",
}

// serveAsset needs no token: the files hold no data, and the sign-in form is among them.
func serveAsset(w http.ResponseWriter, r *http.Request) {
	name := cmp.Or(r.PathValue("file"), "index.html")
	data, err := assets.ReadFile("assets/" + name)
	if err != nil {
		http.NotFound(w, r)
		return
	}
	w.Header().Set("Content-Type", contentTypes[path.Ext(name)])
	_, _ = w.Write(data)
}

// serveJSON makes a handler of a function that reads with the request's token.
func serveJSON[Reply any](c *Console, read func(context.Context, *http.Request) (Reply, error)) http.HandlerFunc {
	answer := func(r *http.Request) (reply Reply, _ error) {
		ctx, cancel := context.WithTimeout(access.WithToken(r.Context(), bearerToken(r)), requestTimeout)
		defer cancel()
		// An unknown token is slow to refuse, and must not hold a slot meanwhile.
		if err := c.guard.CheckToken(ctx); err != nil {
			return reply, err
		}
		if c.slots.Acquire(ctx, 1) != nil {
			return reply, fault.New(fault.Unavailable, "the console is busy")
		}
		defer c.slots.Release(1)
		return read(ctx, r)
	}
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		reply, err := answer(r)
		if err == nil {
			_ = json.NewEncoder(w).Encode(reply) // Only the connection can fail.
			return
		}
		status := statusOf(err)
		if status == http.StatusUnauthorized {
			w.Header().Set("WWW-Authenticate", "Bearer")
		}
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(map[string]string{"error": messageOf(err)})
	}
}

func bearerToken(r *http.Request) string {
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

func messageOf(err error) string {
	if refusal, ok := errors.AsType[*fault.Error](err); ok {
		return refusal.Message
	}
	return err.Error()
}

const (
	pageSize = 50
	// listPageSize is for the lists of topics, groups and queues, in which each row costs a call.
	listPageSize = 20
	// searchSize is how many names of those lists one request compares with its filter.
	searchSize = 5000
)

// A page is part of a list. Pages count from 1.
type page[Row any] struct {
	Rows  []Row `json:"rows"`
	Page  int   `json:"page"`
	Pages int   `json:"pages"`
	Total int   `json:"total"`
}

// pageOf makes rows of the items on the page asked for, or on the nearest that
// there is: a list may have shrunk since it was bookmarked.
func pageOf[Item, Row any](r *http.Request, items []Item, size int, row func(Item) Row) page[Row] {
	return pageOfIndexes(r, len(items), size, func(i int) Row { return row(items[i]) })
}

// pageOfIndexes is pageOf for a list whose items are looked up by their indexes.
func pageOfIndexes[Row any](r *http.Request, total, size int, row func(index int) Row) page[Row] {
	asked, _ := strconv.Atoi(r.URL.Query().Get("page"))
	p := page[Row]{Rows: []Row{}, Pages: max(1, (total+size-1)/size), Total: total}
	p.Page = min(max(asked, 1), p.Pages)
	for i := (p.Page - 1) * size; i < min(p.Page*size, total); i++ {
		p.Rows = append(p.Rows, row(i))
	}
	return p
}

// A namePage is part of a list of topics, groups or queues. Such a list is paged by name, since counting what a token
// may see would take a pass over it.
type namePage[Row any] struct {
	Rows []Row `json:"rows"`
	// Next is the name that the next page comes after. It is empty on the last page.
	Next string `json:"next,omitempty"`
}

// namePageOf lists the names that a request asks for, and makes rows of those that have a text which matches its
// filter. It searches at most searchSize names, so a filtered page that is short, or empty, need not be the last.
func namePageOf[Item interface{ GetName() string }, Row any](
	ctx context.Context, r *http.Request,
	list func(context.Context, *brokerapi.ListPage) ([]Item, error), texts func(Item) []string, row func(Item) Row,
) (*namePage[Row], error) {
	wanted, query := filterOf(r), r.URL.Query()
	searched := listPageSize
	if wanted != "" {
		searched = searchSize
	}
	// The extra name shows whether the list goes on.
	items, err := list(ctx, &brokerapi.ListPage{
		StartAfter: query.Get("after"), Prefix: strings.TrimSpace(query.Get("prefix")), Limit: int32(searched + 1),
	})
	if err != nil {
		return nil, err
	}
	p := &namePage[Row]{Rows: []Row{}}
	for i, item := range items {
		matches := wanted.matches(item.GetName()) || wanted.matches(texts(item)...)
		if i == searched || matches && len(p.Rows) == listPageSize {
			p.Next = items[i-1].GetName()
			break
		}
		if matches {
			p.Rows = append(p.Rows, row(item))
		}
	}
	return p, nil
}

// A filter is text to look for, in lower case.
type filter string

func filterOf(r *http.Request) filter {
	return filter(strings.ToLower(strings.TrimSpace(r.URL.Query().Get("filter"))))
}

func (f filter) matches(texts ...string) bool {
	contains := func(text string) bool { return strings.Contains(strings.ToLower(text), string(f)) }
	return f == "" || slices.ContainsFunc(texts, contains)
}

// matchesPartition compares a filter that is a number with the partition's id, and any other with the texts.
func (f filter) matchesPartition(id int32, texts ...string) bool {
	if n, err := strconv.Atoi(string(f)); err == nil {
		return n == int(id)
	}
	return f.matches(texts...)
}

// troubledOnly reports whether the request is only for rows that need attention.
func troubledOnly(r *http.Request) bool { return r.URL.Query().Has("troubled") }

// measureWithin measures rows concurrently. The budget bounds the partitions that
// are asked about in all, and a row that would exceed it is skipped.
func measureWithin[Row any](budget int, rows []Row, partitions func(Row) int, measure func(Row)) {
	var wg sync.WaitGroup
	for _, row := range rows {
		if cost := partitions(row); cost <= budget {
			budget -= cost
			wg.Go(func() { measure(row) })
		}
	}
	wg.Wait()
}
