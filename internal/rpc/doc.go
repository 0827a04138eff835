// Package rpc carries Thrift calls, many at a time on one connection.
//
// It speaks the stock framed binary protocol, so any Thrift client can call its
// servers, and it drives the stock generated code. It differs from Thrift's own
// client and server in three ways. Replies are matched to calls by sequence id,
// so neither side waits for the other. Binary fields are not copied: decoded
// ones point into their frame, and large encoded ones are written from where
// they lie. And a peer that falls silent is noticed, whatever its callers'
// deadlines.
package rpc
