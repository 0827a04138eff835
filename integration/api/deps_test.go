package api_test

import (
	"slices"
	"strings"
	"testing"
)

// clientDependencies is all that a program links, beyond the standard library, by importing client. None of it is a
// server's code. Every user pays for an addition, in size and in versions to keep up with.
var clientDependencies = []string{
	"github.com/apache/thrift/lib/go/thrift",
	"github.com/golang/snappy",
	module + "internal/authtoken",
	module + "internal/backoff",
	module + "internal/gen/brokerapi",
	module + "internal/limits",
	module + "internal/record",
	module + "internal/rpc",
	module + "internal/rpc/wire",
	module + "internal/tlsconn",
	module + "internal/wake",
	module + "internal/xslices",
}

// codecModules each have many packages, which the client needs to read what Kafka clients have written.
var codecModules = []string{"github.com/klauspost/compress", "github.com/pierrec/lz4/v4"}

func TestTheClientLinksNoServerCode(t *testing.T) {
	for _, path := range goList(t, "-deps", "-f", "{{if not .Standard}}{{.ImportPath}}{{end}}", "./client") {
		own := path == module+"client" || strings.HasPrefix(path, module+"client/internal/")
		isCodec := slices.ContainsFunc(codecModules, func(codec string) bool { return strings.HasPrefix(path, codec) })
		if !own && !isCodec && !slices.Contains(clientDependencies, path) {
			t.Errorf("client depends on %s", path)
		}
	}
}
