package kafka

// The decoder makes each list at the length that it claims, and an element that takes one byte in a frame may take a
// hundred in memory. So a request is first walked by its layout, which allocates nothing and counts the real elements.

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
)

// A field describes one field of a request.
type field struct {
	kind fieldKind
	// size is a fixed field's bytes, or else those of the length that comes first in versions that are not flexible.
	size int
	// element describes a list's elements.
	element                []field
	minVersion, maxVersion int16
}

type fieldKind int

const (
	fixedField fieldKind = iota
	bytesField
	// In flexible versions, each element of a structList ends with tagged fields.
	plainList
	structList
)

func newField(kind fieldKind, size int, element ...field) field {
	return field{kind: kind, size: size, element: element, maxVersion: math.MaxInt16}
}

// These have the names of Kafka's types. A boolean is an i8, and nullable types are as the others.
var (
	i8, i16, i32, i64 = newField(fixedField, 1), newField(fixedField, 2), newField(fixedField, 4), newField(fixedField, 8)
	uuid              = newField(fixedField, 16)
	str, data         = newField(bytesField, 2), newField(bytesField, 4)
)

func listOf(element field) field { return newField(plainList, 4, element) }

func structs(element ...field) field { return newField(structList, 4, element...) }

func (f field) since(version int16) field {
	f.minVersion = version
	return f
}

func (f field) until(version int16) field {
	f.maxVersion = version
	return f
}

var errMalformed = errors.New("it is malformed")

// check walks the rest of a request's header, and then its body, which it returns with its number of elements.
func check(rest []byte, api api, version int16, flexible bool) (body []byte, elements int, _ error) {
	w := walker{rest: rest, version: version, flexible: flexible, maxElements: api.maxElements()}
	w.tags()
	body = w.rest
	w.fields(api.layout)
	w.tags()
	return body, w.elements, w.err
}

// A walker skips fields until its first error.
type walker struct {
	rest                  []byte
	version               int16
	flexible              bool
	elements, maxElements int
	err                   error
}

func (w *walker) fields(fields []field) {
	for _, f := range fields {
		switch {
		case w.version < f.minVersion || w.version > f.maxVersion:
		case f.kind == fixedField:
			w.take(f.size)
		case f.kind == bytesField:
			w.take(w.length(f.size))
		default:
			w.list(f)
		}
	}
}

func (w *walker) list(f field) {
	for left := w.count(w.length(f.size)); left > 0 && w.err == nil; left-- {
		if w.fields(f.element); f.kind == structList {
			w.tags()
		}
	}
}

// tags skips the tagged fields that end a struct. One may hold more of them, so its bytes count as elements too.
func (w *walker) tags() {
	if !w.flexible {
		return
	}
	for left := w.count(w.uvarint()); left > 0 && w.err == nil; left-- {
		w.uvarint()
		w.take(w.count(w.uvarint()))
	}
}

func (w *walker) count(elements int) int {
	if w.elements += elements; w.err == nil && w.elements > w.maxElements {
		w.err = fmt.Errorf("it is over the limit of %d list elements", w.maxElements)
	}
	return elements
}

// length reads the length of some bytes or of a list. It is 0 for null.
func (w *walker) length(size int) int {
	if w.flexible {
		return max(w.uvarint()-1, 0)
	}
	switch b := w.take(size); {
	case b == nil:
		return 0
	case size == 2:
		return max(int(int16(binary.BigEndian.Uint16(b))), 0)
	default:
		return max(int(int32(binary.BigEndian.Uint32(b))), 0)
	}
}

func (w *walker) uvarint() int {
	n, size := binary.Uvarint(w.rest)
	if size <= 0 || size > binary.MaxVarintLen32 || n > math.MaxInt32 {
		size = len(w.rest) + 1
	}
	if w.take(size) == nil {
		return 0
	}
	return int(n)
}

// take returns nil after an error.
func (w *walker) take(size int) (taken []byte) {
	if w.err == nil && size > len(w.rest) {
		w.err = errMalformed
	}
	if w.err == nil {
		taken, w.rest = w.rest[:size], w.rest[size:]
	}
	return taken
}
