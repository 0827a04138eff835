package meta

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/versioned"
)

// fieldsPerFormat is how many Thrift field ids each format has in metastore.thrift. Format 2 has those from 200 to 299,
// and format 1 all below.
const fieldsPerFormat = 100

// Format returns the cluster's format: the newest that every node is known to support.
// Format 1 left the field unset.
func (r *records) Format() int32 { return max(r.cluster.Format, 1) }

// NodesBelowFormat returns the known nodes, live or not, that do not support a format.
func (s *State) NodesBelowFormat(format int32) []*metaapi.Node {
	nodes := slices.Concat(s.Nodes(metaapi.Role_METASTORE), s.Nodes(metaapi.Role_BOOKIE), s.Nodes(metaapi.Role_BROKER))
	return slices.DeleteFunc(nodes, func(n *metaapi.Node) bool { return n.Format >= format })
}

// Require returns a refusal that names a feature, unless the cluster has the format that the feature needs.
func (s *State) Require(format int32, feature string) *metaapi.MetaError {
	if s.Format() >= format {
		return nil
	}
	advice := "it is raised once every node has been upgraded"
	if older := s.NodesBelowFormat(format); len(older) > 0 {
		advice += fmt.Sprintf(", and the %s at %s has not", strings.ToLower(older[0].Role.String()), older[0].Address)
	}
	return Invalid("%s needs cluster format %d, and the format is %d; %s", feature, format, s.Format(), advice)
}

// CommandFormat returns the format that added a command.
func CommandFormat(c *metaapi.Command) int32 {
	for field, value := range reflect.ValueOf(*c).Fields() {
		if !value.IsZero() {
			return fieldFormat(field)
		}
	}
	return 1
}

// Restrict clears the fields that a node of the given format would not decode, at any depth. It writes only to those
// that are set, so it may pass through shared records.
func Restrict(record thrift.TStruct, format int32) { restrict(reflect.ValueOf(record), format) }

func restrict(v reflect.Value, format int32) {
	switch v.Kind() {
	case reflect.Pointer:
		restrict(v.Elem(), format)
	case reflect.Slice:
		for i := range v.Len() {
			restrict(v.Index(i), format)
		}
	case reflect.Struct:
		for field, value := range v.Fields() {
			switch {
			case value.IsZero():
			case fieldFormat(field) > format:
				value.SetZero()
			default:
				restrict(value, format)
			}
		}
	default:
	}
}

// fieldFormat returns the format that added a generated field, whose tag is "name,id".
func fieldFormat(field reflect.StructField) int32 {
	id, _ := strconv.Atoi(strings.Split(field.Tag.Get("thrift"), ",")[1])
	return int32(max(id/fieldsPerFormat, 1))
}

// Encode serialises a Thrift struct, and wraps it with a format's version and a checksum.
func Encode(format versioned.Format, s thrift.TStruct) ([]byte, error) {
	payload, err := rpc.Marshal(s)
	if err != nil {
		return nil, err
	}
	return format.Wrap(payload), nil
}

// Decode reverses Encode. Its error matches versioned.ErrDamaged or versioned.ErrNewer.
func Decode(format versioned.Format, data []byte, s thrift.TStruct) error {
	payload, err := format.Unwrap(data)
	if err != nil {
		return err
	}
	if err := rpc.Unmarshal(payload, s); err != nil {
		return fmt.Errorf("%s %w: %w", format.Name, versioned.ErrDamaged, err)
	}
	return nil
}
