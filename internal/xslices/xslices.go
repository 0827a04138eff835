// Package xslices has what Quire needs of slices beyond the standard library.
package xslices

import (
	"cmp"
	"slices"
)

// Map returns f of each item, or nil if there are none.
func Map[From, To any](from []From, f func(From) To) []To {
	if len(from) == 0 {
		return nil
	}
	to := make([]To, len(from))
	for i, item := range from {
		to[i] = f(item)
	}
	return to
}

// Range returns 0 to n-1.
func Range(n int) []int {
	all := make([]int, n)
	for i := range all {
		all[i] = i
	}
	return all
}

// Distinct returns a sorted copy without repeats.
func Distinct[T cmp.Ordered](items []T) []T {
	return slices.Compact(slices.Sorted(slices.Values(items)))
}
