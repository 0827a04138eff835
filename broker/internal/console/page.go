package console

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
)

const (
	// listRows is for topics, groups and queues, each of which costs a call.
	listRows = 20
	rows     = 50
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
	asked, _ := strconv.Atoi(r.URL.Query().Get("page"))
	p := page[Row]{Rows: []Row{}, Pages: max(1, (len(items)+size-1)/size), Total: len(items)}
	p.Page = min(max(asked, 1), p.Pages)
	for _, item := range items[(p.Page-1)*size : min(p.Page*size, len(items))] {
		p.Rows = append(p.Rows, row(item))
	}
	return p
}

// A filter is text to look for, in lower case.
type filter string

func filterOf(r *http.Request) filter {
	return filter(strings.ToLower(strings.TrimSpace(r.URL.Query().Get("filter"))))
}

func (f filter) matches(texts ...string) bool {
	return f == "" || slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(strings.ToLower(text), string(f)) })
}

// matchesPartition takes a number for a partition's, and anything else for part of a text.
func (f filter) matchesPartition(id int32, texts ...string) bool {
	if n, err := strconv.Atoi(string(f)); err == nil {
		return n == int(id)
	}
	return f.matches(texts...)
}

// troubledOnly reports whether the request is only for rows that need attention.
func troubledOnly(r *http.Request) bool { return r.URL.Query().Has("troubled") }

// measureWithin measures rows together, passing over those that would take the
// partitions asked about beyond the budget.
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
