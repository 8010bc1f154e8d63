//go:build linux || darwin

package tracelog

import (
	"errors"
	"os"
	"syscall"
)

// lockedByAnother takes the file's lock if it can, until the file is closed.
func lockedByAnother(file *os.File) bool {
	return errors.Is(syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB), syscall.EWOULDBLOCK)
}
