// Package spawn holds what it takes to run several servers as child processes on one machine: ports that stay theirs
// across restarts, and children that die with their parent.
package spawn

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"syscall"
)

// These ports lie above Quire's defaults and below those that kernels hand out by themselves, so nothing takes one by
// chance while its server is down.
const (
	firstPort = 10_000
	portCount = 6_000
)

// ReserveAddr returns a loopback address on which nothing listens, and which no other caller gets until lock is closed.
// The lock is the UDP port of the same number, so it holds across processes, and cannot be left behind.
func ReserveAddr() (addr string, lock io.Closer, err error) {
	for range portCount {
		port := firstPort + rand.IntN(portCount)
		addr := fmt.Sprintf("127.0.0.1:%d", port)
		lock, err := net.ListenPacket("udp", addr)
		if err != nil {
			continue
		}
		if canBind(port) {
			return addr, lock, nil
		}
		_ = lock.Close()
	}
	return "", nil, errors.New("no loopback port is free")
}

// canBind tries a TCP port without listening on it. A listener, even a closed one, would hold the port for as long as a
// process forked meanwhile had a copy.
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
