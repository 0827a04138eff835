package procs

import "syscall"

// dieWithParent covers a test binary that ends without its cleanups, as one
// that times out does.
func dieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
