package numa

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

// Place binds fresh, untouched pages to a node, faults them in, and checks that they came from there.
func Place(addr uintptr, size, node int) error {
	const policyBind = 2 // MPOL_BIND
	mask := make([]uint64, node/64+1)
	mask[node/64] = 1 << (node % 64)
	// The kernel reads one bit fewer than it is told.
	bits := uintptr(len(mask)*64 + 1)
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, addr, uintptr(size), policyBind, uintptr(unsafe.Pointer(&mask[0])), bits, 0)
	if errno != 0 {
		return refusal("mbind", node, errno)
	}
	hostmem.Touch(addr, size)

	const nodeOfAddress = 3 // MPOL_F_NODE | MPOL_F_ADDR
	var found int32
	_, _, errno = unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&found)), 0, 0, addr, nodeOfAddress, 0)
	if errno != 0 {
		return refusal("get_mempolicy", node, errno)
	}
	if int(found) != node {
		return fmt.Errorf("memory that was bound to NUMA node %d came from node %d", node, found)
	}
	return nil
}

func refusal(call string, node int, errno unix.Errno) error {
	what := fmt.Sprintf("%s for NUMA node %d: %v", call, node, errno)
	switch {
	case errors.Is(errno, unix.ENOMEM):
		return fmt.Errorf("%w: %s", driver.ErrOutOfMemory, what)
	case errors.Is(errno, unix.EINVAL):
		return driver.Unsupported(what + "; the node must be online and in this process's cpuset.mems")
	}
	return driver.Unsupported(what + "; the kernel needs NUMA support, and a container CAP_SYS_NICE")
}
