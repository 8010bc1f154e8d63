//go:build !linux

package cuda

import "time"

func nanosleep(d time.Duration) { time.Sleep(d) }
