//go:build !linux

package spawn

import "syscall"

// DieWithParent returns no attributes: only Linux can tie a child to its parent.
func DieWithParent() *syscall.SysProcAttr { return nil }
