package spawn

import "syscall"

// DieWithParent returns the attributes of a child that is killed if its parent ends without cleaning up.
func DieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
