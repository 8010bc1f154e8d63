package thread

import "syscall"

// ID names the caller's thread, and so a goroutine that is locked to it.
func ID() int { return syscall.Gettid() }
