package meta

import (
	"iter"

	"github.com/tidwall/btree"
)

// A table is a map that keeps its keys in order, and that can be cloned in constant time. A clone shares its nodes with
// the original, which copies each node before it next changes it.
type table[K, V any] struct{ tree *btree.BTreeG[row[K, V]] }

type row[K, V any] struct {
	key   K
	value V
}

func newTable[K, V any](compare func(a, b K) int) table[K, V] {
	less := func(a, b row[K, V]) bool { return compare(a.key, b.key) < 0 }
	return table[K, V]{btree.NewBTreeGOptions(less, btree.Options{NoLocks: true})}
}

func (t table[K, V]) len() int { return t.tree.Len() }

// get returns a key's value, or the zero value.
func (t table[K, V]) get(key K) V {
	found, _ := t.tree.Get(row[K, V]{key: key})
	return found.value
}

// put returns the value that it replaces, or the zero value. It is quickest for keys that come in order.
func (t table[K, V]) put(key K, value V) V {
	old, _ := t.tree.Load(row[K, V]{key, value})
	return old.value
}

// remove returns the value that it removes, or the zero value.
func (t table[K, V]) remove(key K) V {
	old, _ := t.tree.Delete(row[K, V]{key: key})
	return old.value
}

// removeRange removes the keys from first up to, not including, limit.
func (t table[K, V]) removeRange(first, limit K) {
	var keys []K
	for key := range t.between(first, limit) {
		keys = append(keys, key)
	}
	for _, key := range keys {
		t.remove(key)
	}
}

func (t table[K, V]) values() iter.Seq[V] {
	return func(yield func(V) bool) {
		t.tree.Scan(func(r row[K, V]) bool { return yield(r.value) })
	}
}

// valuesFrom yields the values of a key and of those after it.
func (t table[K, V]) valuesFrom(first K) iter.Seq[V] {
	return func(yield func(V) bool) {
		t.tree.Ascend(row[K, V]{key: first}, func(r row[K, V]) bool { return yield(r.value) })
	}
}

// between yields the rows from first up to, not including, limit.
func (t table[K, V]) between(first, limit K) iter.Seq2[K, V] {
	return func(yield func(K, V) bool) {
		end := row[K, V]{key: limit}
		t.tree.Ascend(row[K, V]{key: first}, func(r row[K, V]) bool { return t.tree.Less(r, end) && yield(r.key, r.value) })
	}
}

// valuesBetween returns the values that between yields.
func (t table[K, V]) valuesBetween(first, limit K) (values []V) {
	for _, value := range t.between(first, limit) {
		values = append(values, value)
	}
	return values
}

// clone may run beside the table's readers, but not beside a change or another clone.
func (t table[K, V]) clone() table[K, V] { return table[K, V]{t.tree.Copy()} }
