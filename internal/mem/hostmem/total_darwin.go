package hostmem

import "golang.org/x/sys/unix"

func total() int {
	size, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return 0
	}
	return int(size)
}
