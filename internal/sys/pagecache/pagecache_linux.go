package pagecache

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Count is how many of the offsets in a file of size bytes are cached.
//
// It does not use cachestat, which looks at the wrong file on overlayfs and so finds every file of a container cold.
func Count(f *os.File, size int64, offsets []int64) (int, error) {
	cached, err := countMapped(int(f.Fd()), size, offsets)
	if err != nil {
		return countReadable(int(f.Fd()), offsets)
	}
	return cached, nil
}

func countMapped(fd int, size int64, offsets []int64) (cached int, err error) {
	// The mapping reaches beyond the file, and beyond any huge page that holds its end.
	const margin = 1 << 30
	mapping, err := unix.Mmap(fd, 0, int(size+margin), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return 0, err
	}
	defer unix.Munmap(mapping) //nolint:errcheck // It cannot fail on a whole mapping.
	resident := func(offset int64) bool {
		var state byte
		page := &mapping[offset-offset%int64(os.Getpagesize())]
		if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(page)), 1, uintptr(unsafe.Pointer(&state))); errno != 0 {
			err = errno
		}
		return state&1 != 0
	}
	// Linux says that all is cached to those who may not write the file, and gVisor says so to everyone.
	if resident(size + margin - 1) {
		return 0, errors.ErrUnsupported
	}
	for _, offset := range offsets {
		if resident(offset) {
			cached++
		}
	}
	return cached, err
}

// countReadable tries reads that may not wait. Each miss brings a page in, so callers should vary their offsets.
func countReadable(fd int, offsets []int64) (cached int, err error) {
	// The advice stops a miss from reading ahead. The count is right without it.
	_ = unix.Fadvise(fd, 0, 0, unix.FADV_RANDOM)
	defer unix.Fadvise(fd, 0, 0, unix.FADV_NORMAL) //nolint:errcheck // As above.
	oneByte := [][]byte{{0}}
	for _, offset := range offsets {
		switch _, err := unix.Preadv2(fd, oneByte, offset, unix.RWF_NOWAIT); {
		case err == nil:
			cached++
		case !errors.Is(err, unix.EAGAIN):
			return 0, err
		}
	}
	return cached, nil
}

// Bypass makes the reads of f direct. It tries one, since some file systems take the flag and refuse the reads.
func Bypass(f *os.File) error {
	flags, err := unix.FcntlInt(f.Fd(), unix.F_GETFL, 0)
	if err == nil {
		_, err = unix.FcntlInt(f.Fd(), unix.F_SETFL, flags|unix.O_DIRECT)
	}
	if err == nil {
		_, err = unix.Pread(int(f.Fd()), AlignedBytes(Block), 0)
	}
	if errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("%w: the file system refuses it", errors.ErrUnsupported)
	}
	return err
}

// Evict asks the system to drop a file from its cache.
func Evict(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	// Pages that have not been written out would stay.
	return errors.Join(f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
}
