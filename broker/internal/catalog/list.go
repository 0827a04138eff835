package catalog

import (
	"context"
	"iter"
	"slices"
	"strings"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A Selection says which names to list: those of a page that the caller may see.
type Selection struct {
	brokerapi.ListPage
	// A name is visible if it is one of Names, or begins with one of Prefixes.
	Names, Prefixes []string
}

type named interface{ GetName() string }

// List refreshes the mirror, and makes a row of each record that is selected. from yields the records in order of name.
// If the metastore is down, the rows may be stale.
//
// Each record is viewed separately, so that no list keeps the mirror from its updates. Hidden names are not walked
// through, so a page costs the same however many of them there are.
func List[Record named, Row any](
	ctx context.Context, mirror *meta.Mirror, selected Selection,
	from func(*meta.State, string) iter.Seq[Record], describe func(*meta.State, Record) Row,
) ([]Row, error) {
	if selected.Limit < 0 {
		return nil, fault.New(fault.Invalid, "the limit of a page cannot be negative")
	}
	New(mirror).Refresh(ctx)
	if !mirror.Loaded() {
		return nil, fault.NoMetastore()
	}

	rows := []Row{} // Thrift takes a nil list for a missing result.
	next := max(successor(selected.StartAfter), selected.Prefix)
	// add lists the next record if its name is in a range, and reports whether it was.
	add := func(r nameRange) (added bool) {
		mirror.View(func(s *meta.State) {
			for record := range from(s, max(next, r.first)) {
				if name := record.GetName(); r.contains(name) && strings.HasPrefix(name, selected.Prefix) {
					rows, next, added = append(rows, describe(s, record)), successor(name), true
				}
				break
			}
		})
		return added
	}
	for _, r := range selected.visibleRanges() {
		for added := true; added && (selected.Limit == 0 || len(rows) < int(selected.Limit)); {
			added = add(r)
		}
	}
	return rows, nil
}

// successor returns the first string that comes after a name.
func successor(name string) string { return name + "\x00" }

// A nameRange is one name or, if prefix is set, all the names that begin with it.
type nameRange struct {
	first  string
	prefix bool
}

func (r nameRange) contains(name string) bool {
	return name == r.first || r.prefix && strings.HasPrefix(name, r.first)
}

// visibleRanges returns the ranges in order of their first names. They may overlap.
func (s Selection) visibleRanges() (ranges []nameRange) {
	for _, prefix := range s.Prefixes {
		ranges = append(ranges, nameRange{prefix, true})
	}
	for _, name := range s.Names {
		ranges = append(ranges, nameRange{name, false})
	}
	slices.SortFunc(ranges, func(a, b nameRange) int { return strings.Compare(a.first, b.first) })
	return ranges
}
