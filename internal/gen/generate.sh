#!/bin/sh
# Regenerates the Go code for the given .thrift files, or for all of them.
# Needs the Thrift compiler, version 0.17.
set -eu
cd "$(dirname "$0")/../.."
[ $# -gt 0 ] || set -- broker/broker.thrift broker/classic.thrift bookie/bookie.thrift metastore/metastore.thrift

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
for idl; do
	thrift --gen go:skip_remote,package_prefix=github.com/quire-mq/quire/internal/gen/ -out "$out" "$idl"
done
gofmt -w "$out"
cp -R "$out"/. internal/gen/
