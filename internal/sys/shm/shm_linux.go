package shm

import (
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Create makes size zero bytes that nobody can shrink or grow.
func Create(name string, size int) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), name)
	err = f.Truncate(int64(size))
	if err == nil {
		// Otherwise whoever has a read-only descriptor could open it again for writing, through /proc.
		err = f.Chmod(0o400)
	}
	if err == nil {
		_, err = unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
		err = os.NewSyscallError("fcntl", err)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// Check refuses a descriptor whose mapping of size bytes could ever fault.
func Check(f *os.File, size int) error {
	if seals, err := unix.FcntlInt(f.Fd(), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return errors.New("the descriptor is not shared memory that is sealed against shrinking")
	}
	info, err := f.Stat()
	if err == nil && info.Size() != int64(size) {
		return fmt.Errorf("the shared memory has %d bytes, not %d", info.Size(), size)
	}
	return err
}

// Duplicate is another descriptor with the same access.
func Duplicate(f *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	return os.NewFile(uintptr(fd), f.Name()), nil
}

// ReadOnly is another descriptor, which the kernel will not map for writing.
func ReadOnly(f *os.File) (*os.File, error) {
	reopened, err := os.Open(fmt.Sprintf("/proc/self/fd/%d", f.Fd()))
	if errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("a read-only descriptor needs /proc to be mounted: %w", err)
	}
	return reopened, err
}

// Map checks f and maps all of it for reading and writing. The mapping outlives the descriptor.
func Map(f *os.File, size int) (uintptr, error) {
	if err := Check(f, size); err != nil {
		return 0, err
	}
	addr, err := unix.MmapPtr(int(f.Fd()), 0, nil, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	return uintptr(addr), os.NewSyscallError("mmap", err)
}

// Unmap undoes Map.
func Unmap(addr uintptr, size int) error {
	return os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(CounterAt(addr)), uintptr(size)))
}

// The futex operations that work between processes.
const futexWait, futexWake = 0, 1

func (c *Counter) wake() {
	const everybody = 1<<31 - 1
	_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(c)), futexWake, everybody) // Waiters poll too.
}

// sleep returns early for many reasons, and the caller looks again whichever it is.
func (c *Counter) sleep(seen uint32, most time.Duration) {
	timeout := unix.NsecToTimespec(int64(most))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(c)), futexWait, uintptr(seen), uintptr(unsafe.Pointer(&timeout)), 0, 0)
}
