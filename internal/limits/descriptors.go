//go:build unix

package limits

import (
	"math"
	"syscall"
)

// Descriptors returns how many files and sockets the process may have open. An operator can change that while it runs.
func Descriptors() int {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return math.MaxInt32
	}
	return int(min(limit.Cur, math.MaxInt32))
}
