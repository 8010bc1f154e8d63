package host

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const (
	hasVirtualMemory    = true
	defaultMappingLimit = 65530
	reservationFlags    = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE
	noFile              = -1
)

// pageFile is the sparse memfd that holds every private page. Offsets are never reused: holes cost nothing, and
// pages made one after another then share a kernel mapping.
type pageFile struct {
	fd, size int
}

func openPageFile() (*pageFile, error) {
	fd, err := unix.MemfdCreate("gpumem-host", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	return &pageFile{fd: fd}, nil
}

func (f *pageFile) extend(size int) (offset int, err error) {
	if err := unix.Ftruncate(f.fd, int64(f.size+size)); err != nil {
		return 0, fmt.Errorf("%w: the file of pages cannot grow by %s: %w; check ulimit -f", driver.ErrOutOfMemory, bytesize.Format(size), err)
	}
	f.size += size
	return f.size - size, nil
}

func (f *pageFile) punch(offset, size int) error {
	for {
		err := unix.Fallocate(f.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(offset), int64(size))
		if !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("fallocate", err)
		}
	}
}

func (f *pageFile) mapAt(addr uintptr, p *page) error {
	fd, offset := f.fd, p.offset
	if p.file != nil {
		fd, offset = int(p.file.Fd()), 0
	}
	_, errno := mapWithoutAccess(addr, p.size, unix.MAP_SHARED|unix.MAP_FIXED, fd, offset)
	return mappingError("mmap", errno)
}

func (f *pageFile) close() error { return os.NewSyscallError("close", unix.Close(f.fd)) }

// reserveAddresses asks for a page more than it needs, and cuts the ends off to align the rest.
func reserveAddresses(size int) (uintptr, error) {
	start, errno := mapWithoutAccess(0, size+pageSize, reservationFlags, noFile, 0)
	if errno != 0 {
		return 0, fmt.Errorf("%w: no room for %s of addresses: %w; check ulimit -v and the vm.max_map_count sysctl",
			driver.ErrOutOfMemory, bytesize.Format(size), errno)
	}
	head := bytesize.RoundUp(int(start), pageSize) - int(start)
	addr := start + uintptr(head)
	// An end that cannot be cut off wastes only addresses.
	if head > 0 {
		_ = unreserveAddresses(start, head)
	}
	_ = unreserveAddresses(addr+uintptr(size), pageSize-head)
	return addr, nil
}

func unreserveAddresses(addr uintptr, size int) error {
	_, _, errno := unix.Syscall(unix.SYS_MUNMAP, addr, uintptr(size), 0)
	return mappingError("munmap", errno)
}

// clearAddresses turns mappings back into reserved addresses in one step, so that nothing else can take them.
func clearAddresses(addr uintptr, size int) error {
	_, errno := mapWithoutAccess(addr, size, reservationFlags|unix.MAP_FIXED, noFile, 0)
	return mappingError("mmap", errno)
}

func allowAccess(addr uintptr, size int, writable bool) error {
	var protection uintptr = unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	_, _, errno := unix.Syscall(unix.SYS_MPROTECT, addr, uintptr(size), protection)
	return mappingError("mprotect", errno)
}

func mapWithoutAccess(addr uintptr, size, flags, fd, offset int) (uintptr, unix.Errno) {
	start, _, errno := unix.Syscall6(unix.SYS_MMAP, addr, uintptr(size), unix.PROT_NONE, uintptr(flags), uintptr(fd), uintptr(offset))
	return start, errno
}

func mappingError(call string, errno unix.Errno) error {
	switch errno {
	case 0:
		return nil
	case unix.ENOMEM:
		return fmt.Errorf("%s: %w", call, errMappings)
	default:
		return os.NewSyscallError(call, errno)
	}
}

// mappingLimit is how many mappings the kernel allows a process.
func mappingLimit() int {
	if text, err := os.ReadFile("/proc/sys/vm/max_map_count"); err == nil {
		if limit, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
			return limit
		}
	}
	return defaultMappingLimit
}
