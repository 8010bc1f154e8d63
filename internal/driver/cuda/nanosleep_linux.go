package cuda

import (
	"time"

	"golang.org/x/sys/unix"
)

// nanosleep sleeps in the kernel, whose timers are finer than Go's. A signal may cut it short.
func nanosleep(d time.Duration) {
	length := unix.NsecToTimespec(d.Nanoseconds())
	_ = unix.Nanosleep(&length, nil)
}
