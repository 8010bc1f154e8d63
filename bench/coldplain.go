package main

import (
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/sys/pagecache"
)

// plainReader reads a file into buffers of its own, and does nothing with the bytes.
type plainReader struct {
	direct        bool
	threads, size int
	// apart gives each thread one long stretch. Otherwise they move through the file together.
	apart bool
}

var plainReaders = []plainReader{
	// fastsafetensors reads as these two do, with a thread for each block of the file.
	{false, 1, 16 * bytesize.MiB, true},
	{false, 16, 16 * bytesize.MiB, true},
	{false, 16, 2 * bytesize.MiB, false},
	{true, 4, 2 * bytesize.MiB, false},
	{true, 4, 16 * bytesize.MiB, false},
	{true, 16, 16 * bytesize.MiB, true},
	{true, 24, 2 * bytesize.MiB, false},
	{true, 64, 4 * bytesize.MiB, false},
}

func (r plainReader) String() string {
	return fmt.Sprintf("%s, %d x %d MiB, %s", map[bool]string{true: "direct", false: "buffered"}[r.direct], r.threads, r.size/bytesize.MiB,
		map[bool]string{true: "apart", false: "together"}[r.apart])
}

// read times the reading of a file's first size bytes.
func (r plainReader) read(path string, size int) (nanoseconds float64, err error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	if r.direct {
		if err := pagecache.Bypass(file); err != nil {
			return 0, err
		}
	}
	pieces := (size + r.size - 1) / r.size
	buffers := make([][]byte, min(r.threads, pieces))
	for i := range buffers {
		// Huge pages, as staging has on a GPU, let the system give the disk fewer and longer segments.
		length := bytesize.RoundUp(min(r.size, size), hostmem.HugePage)
		addr, err := hostmem.AllocPinnable(length, os.Getpagesize(), -1)
		if err != nil {
			return 0, err
		}
		defer hostmem.Free(addr, length) //nolint:errcheck // It cannot fail on a whole allocation.
		buffers[i] = driver.Bytes(addr, length)
		for at := 0; at < len(buffers[i]); at += pagecache.Block {
			buffers[i][at] = 1 // Its page faults are not the disk's time.
		}
	}
	var threads errgroup.Group
	var shared atomic.Int64
	start := clock()
	for i, buffer := range buffers {
		next, end := &shared, pieces
		if r.apart {
			next, end = new(atomic.Int64), (i+1)*pieces/len(buffers)
			next.Store(int64(i * pieces / len(buffers)))
		}
		threads.Go(func() error {
			for piece := int(next.Add(1)) - 1; piece < end; piece = int(next.Add(1)) - 1 {
				need := min(r.size, size-piece*r.size)
				if n, err := file.ReadAt(buffer[:bytesize.RoundUp(need, pagecache.Block)], int64(piece*r.size)); n < need {
					return err
				}
			}
			return nil
		})
	}
	err = threads.Wait()
	return clock() - start, err
}
