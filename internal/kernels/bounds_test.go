package kernels

import (
	"bytes"
	"os"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// These tests are what the bundle's "run sanitize" gives to compute-sanitizer. Each range ends where its allocation
// does and follows bytes that were never written, so a kernel that strays by one byte is seen.

// exact is GPU memory that the sanitizer knows to the byte.
type exact struct {
	*fixture
	staging uintptr
	api     *cu.API // nil on the host device
}

const mostExact = 64 << 10

func exactOn(f *fixture) exact {
	e := exact{fixture: f, staging: f.place(driver.Pinned, make([]byte, mostExact))}
	if f.dev.Info().Backend != "host" {
		e.api = must.Get(cu.Load("libcuda.so.1"))
	}
	return e
}

// after returns size bytes that start skew bytes into an allocation. It calls CUDA itself, since Alloc rounds up.
func (e exact) after(skew, size int) uintptr {
	if e.api == nil {
		return e.place(driver.GPU, make([]byte, skew+size)) + uintptr(skew)
	}
	call := func(fn func(cu.Caller) cu.Status) {
		c := e.api.Caller()
		defer c.Release()
		must.Do(e.dev.Do(func() error { return fn(c).Err() }))
	}
	var addr uintptr
	call(func(c cu.Caller) cu.Status {
		out := ffi.New[uintptr](c.Frame)
		status := c.MemAlloc(out, skew+size)
		addr = *out
		return status
	})
	e.t.Cleanup(func() { call(func(c cu.Caller) cu.Status { return c.MemFree(addr) }) })
	return addr + uintptr(skew)
}

func (e exact) put(addr uintptr, data []byte) uintptr {
	copy(driver.Bytes(e.staging, mostExact), data)
	e.finish(e.dev.Copy(e.stream, addr, e.staging, len(data)))
	return addr
}

func (e exact) get(addr uintptr, size int) []byte {
	e.finish(e.dev.Copy(e.stream, e.staging, addr, size))
	return bytes.Clone(driver.Bytes(e.staging, size))
}

func (e exact) copyBatch(ranges ...Range) {
	size := len(ranges) * RangeSize
	copy(Table(e.staging, len(ranges)), ranges)
	table := e.put(e.after(0, size), driver.Bytes(e.staging, size))
	e.launch(CopyBatch, CopyBatchShape(len(ranges)), uint64(table), uint64(len(ranges)))
}

func TestBoundsOfCopyBatch(t *testing.T) {
	data := testkit.Noise(MaxRange, 0)
	onKernelAndTwin(t, func(f *fixture) []byte {
		e := exactOn(f)
		var ranges []Range // 99 of them, so the last block is not full
		for _, size := range []int{1, 2, 3, 15, 16, 17, 33, 511, 2049, MaxRange - 1, MaxRange} {
			// Each width of copy, with and without a head.
			for _, skew := range [][2]int{{0, 0}, {5, 5}, {0, 8}, {11, 3}, {4, 0}, {1, 13}, {0, 2}, {15, 1}, {7, 0}} {
				ranges = append(ranges, Range{e.after(skew[0], size), e.put(e.after(skew[1], size), data[:size]), size})
			}
		}
		e.copyBatch(ranges...)
		for _, r := range ranges {
			if !bytes.Equal(e.get(r.Dst, r.Size), data[:r.Size]) {
				t.Errorf("wrong bytes from %+x", r)
			}
		}
		return nil
	})
}

func TestBoundsOfCollectives(t *testing.T) {
	const ranks, stride = 3, 16 << 10
	data := testkit.Noise(ranks*stride, 0)
	onKernelAndTwin(t, func(f *fixture) (results []byte) {
		e := exactOn(f)
		run := func(skew, size, parts int, call func(Blocks) Call) (blocks [][]byte) {
			start := e.after(skew, (ranks-1)*stride+parts*size)
			for at := 0; at < ranks*stride; at += stride {
				e.put(start+uintptr(at), data[at:][:parts*size])
			}
			c := call(Blocks{Start: start, Stride: stride, Ranks: ranks})
			e.call(c)
			for at := 0; at < ranks*stride; at += stride {
				if blocks = append(blocks, e.get(start+uintptr(at), parts*size)); !bytes.Equal(blocks[0], blocks[len(blocks)-1]) {
					t.Errorf("%s of %d bytes at %d leaves the ranks with different bytes", c.Kernel.name, size, skew)
				}
			}
			return blocks
		}
		for _, count := range []int{1, 3, 4, 9, 1031} {
			for _, skew := range []int{0, 1, 3} {
				for _, f := range formats {
					size := count * f.width
					sum := func(in Blocks) Call { return Portable().SumTwoShot(f.elem, Grid(size, MostBlocks), in, size, Barrier{}) }
					results = append(results, run(skew*f.width, size, 1, sum)[0]...)
				}
				spread := func(in Blocks) Call { return Portable().Spread(Grid(5*count, MostBlocks), in, 5*count, 1, 2, Barrier{}) }
				results = append(results, run(5*skew, 5*count, 2, spread)[0]...)
			}
		}
		return results
	})
}

// The planted mistakes prove that the sanitizer sees into this program. Both stay inside the driver's rounding.
func plant(t *testing.T, mistake func(exact)) {
	if os.Getenv("GPUMEM_TEST_PLANT") == "" {
		t.Skip("a control for compute-sanitizer")
	}
	onKernelAndTwin(t, func(f *fixture) []byte {
		if e := exactOn(f); e.api != nil {
			mistake(e)
		}
		return nil
	})
}

func TestPlantedOverrun(t *testing.T) {
	plant(t, func(e exact) { e.copyBatch(Range{e.after(0, 33), e.put(e.after(0, 34), make([]byte, 34)), 34}) })
}

func TestPlantedReadOfUnwrittenBytes(t *testing.T) {
	plant(t, func(e exact) { e.copyBatch(Range{e.after(0, 33), e.after(0, 33), 33}) })
}
