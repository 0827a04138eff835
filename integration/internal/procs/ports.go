package procs

import (
	"fmt"
	"math/rand/v2"
	"net"
	"syscall"
	"testing"
)

// These ports lie above Quire's defaults and below those that kernels hand out
// by themselves, so nothing takes one by chance while its server is down.
const (
	firstPort = 10_000
	portCount = 6_000
)

// ReserveAddr returns a loopback address on which nothing listens, and which no
// other test gets until this one ends. The lock is the UDP port of the same
// number: it holds across processes, and cannot be left behind.
func ReserveAddr(tb testing.TB) string {
	tb.Helper()
	for range portCount {
		port := firstPort + rand.IntN(portCount)
		addr := fmt.Sprintf("127.0.0.1:%d", port)
		lock, err := net.ListenPacket("udp", addr)
		if err != nil {
			continue
		}
		if canBind(port) {
			tb.Cleanup(func() { _ = lock.Close() })
			return addr
		}
		_ = lock.Close()
	}
	tb.Fatal("no loopback port is free")
	return ""
}

// canBind tries a TCP port without listening on it. A listener, even a closed
// one, would hold the port for as long as a process forked meanwhile had a copy.
func canBind(port int) bool {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	defer func() { _ = syscall.Close(fd) }()
	syscall.CloseOnExec(fd)
	return syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) == nil &&
		syscall.Bind(fd, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}) == nil
}
