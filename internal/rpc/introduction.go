package rpc

import (
	"context"
	"errors"

	"github.com/apache/thrift/lib/go/thrift"
)

// An introduction is the argument of a connection's first ping. It tells the server which connections belong to one
// client, so that it serves or refuses them together. The zero value is that of a connection that stands alone.
type introduction struct {
	// id is random.
	id int64
	// control marks the connection that carries the client's short calls.
	control bool
}

const (
	idField = iota + 1
	controlField
)

func (i *introduction) Write(ctx context.Context, p thrift.TProtocol) error {
	return errors.Join(
		p.WriteFieldBegin(ctx, "id", thrift.I64, idField), p.WriteI64(ctx, i.id),
		p.WriteFieldBegin(ctx, "control", thrift.BOOL, controlField), p.WriteBool(ctx, i.control),
		p.WriteFieldStop(ctx),
	)
}

func (i *introduction) Read(ctx context.Context, p thrift.TProtocol) error {
	for {
		_, kind, field, err := p.ReadFieldBegin(ctx)
		switch {
		case err != nil || kind == thrift.STOP:
			return err
		case field == idField && kind == thrift.I64:
			i.id, err = p.ReadI64(ctx)
		case field == controlField && kind == thrift.BOOL:
			i.control, err = p.ReadBool(ctx)
		default:
			err = p.Skip(ctx, kind)
		}
		if err != nil {
			return err
		}
	}
}
