// Ceiling is the least that a replicated, synced log can do: a relay passes a stream
// of opaque bytes to three sinks, and each of those group-commits them to files that
// it reuses. Every answer is eight bytes: how much of the stream is synced, at the
// relay on two of the three.
//
//	ceiling sink ADDR DIR
//	ceiling relay ADDR SINK SINK SINK
package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	files     = 4
	fileSize  = 64 << 20
	groupSize = 4 << 20
	readSize  = 256 << 10
)

func main() {
	role, addr, args := os.Args[1], os.Args[2], os.Args[3:]
	serve := func(conn net.Conn) { relay(conn, args) }
	if role == "sink" {
		serve = newRing(args[0]).sink
	}
	listener, err := net.Listen("tcp", addr)
	check(err)
	fmt.Println("ready")
	for {
		conn, err := listener.Accept()
		check(err)
		serve(conn)
		_ = conn.Close()
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func relay(client net.Conn, addrs []string) {
	var (
		mu       sync.Mutex
		synced   = make([]uint64, len(addrs))
		answered uint64
		sinks    []net.Conn
	)
	for i, addr := range addrs {
		sink, err := net.Dial("tcp", addr)
		check(err)
		defer func() { _ = sink.Close() }()
		sinks = append(sinks, sink)
		go func() {
			for length := uint64(0); binary.Read(sink, binary.BigEndian, &length) == nil; {
				mu.Lock()
				synced[i] = length
				if quorum := slices.Sorted(slices.Values(synced))[len(synced)/2]; quorum > answered {
					answered = quorum
					_ = binary.Write(client, binary.BigEndian, quorum) // The read finds a client gone.
				}
				mu.Unlock()
			}
		}()
	}
	for buffer := make([]byte, readSize); ; {
		n, err := client.Read(buffer)
		if err != nil {
			return
		}
		for _, sink := range sinks {
			_, err := sink.Write(buffer[:n])
			check(err)
		}
	}
}

// A ring is files that have been written before, so that a sync waits for nothing but data.
type ring struct {
	files []disk.File
	at    int64
}

func newRing(dir string) *ring {
	r := new(ring)
	for i := range files {
		file, err := disk.OS{}.Create(filepath.Join(dir, fmt.Sprint(i)))
		check(err)
		// Larger writes would leave the cache with large pages, each synced whole.
		for at := int64(0); at < fileSize; at += 4096 {
			_, err = file.WriteAt(make([]byte, 4096), at)
			check(err)
		}
		check(file.Sync())
		r.files = append(r.files, file)
	}
	return r
}

func (r *ring) commit(group []byte) {
	if r.at+int64(len(group)) > fileSize {
		r.files, r.at = append(r.files[1:], r.files[0]), 0
	}
	_, err := r.files[0].WriteAt(group, r.at)
	check(err)
	check(r.files[0].Sync())
	r.at += int64(len(group))
}

// sink gathers the next group while it commits one.
func (r *ring) sink(conn net.Conn) {
	var (
		mu      sync.Mutex
		changed = sync.NewCond(&mu)
		pending []byte
		closed  bool
	)
	go func() {
		for buffer := make([]byte, readSize); !closed; changed.Broadcast() {
			n, err := conn.Read(buffer)
			mu.Lock()
			for len(pending) >= groupSize {
				changed.Wait()
			}
			pending, closed = append(pending, buffer[:n]...), err != nil
			mu.Unlock()
		}
	}()
	var group []byte
	for synced := uint64(0); ; {
		mu.Lock()
		for len(pending) == 0 && !closed {
			changed.Wait()
		}
		group, pending = pending, group[:0]
		mu.Unlock()
		changed.Broadcast()
		if len(group) == 0 {
			return
		}
		r.commit(group)
		synced += uint64(len(group))
		_ = binary.Write(conn, binary.BigEndian, synced) // The read finds a relay gone.
	}
}
