//go:build !unix

package limits

import "math"

// Descriptors returns how many files and sockets the process may have open. Only Unix has such a limit.
func Descriptors() int { return math.MaxInt32 }
