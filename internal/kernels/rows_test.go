package kernels

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func (f *fixture) copyRows(r Rows, blocks int) {
	args := r.Args()
	call := Call{Kernel: CopyRows, Shape: r.Shape(blocks)}
	call.add(args[:]...)
	f.call(call)
}

func TestCopyRows(t *testing.T) {
	const layers, rows, count = 3, 200, 190 // With one block, each warp looks pieces up more than once.
	random := rand.New(rand.NewPCG(1, 2))
	dstRows, srcRows := random.Perm(rows)[:count], random.Perm(rows)[:count]
	for i, size := range []int{1, 6, 100, 1000, 4096, 4097, 8208} {
		kinds := [][2]driver.Kind{{driver.GPU, driver.Pinned}, {driver.Pinned, driver.GPU}, {driver.GPU, driver.GPU}}[i%3]
		source, want := testkit.Noise(layers*rows*size, i), make([]byte, layers*rows*size)
		for layer := range layers {
			for n, row := range dstRows {
				copy(want[(layer*rows+row)*size:][:size], source[(layer*rows+srcRows[n])*size:])
			}
		}
		onKernelAndTwin(t, func(f *fixture) results {
			dst, src := f.place(kinds[0], make([]byte, len(want))), f.place(kinds[1], source)
			side := func(start uintptr, indices []int) RowSide {
				s := RowSide{f.place(driver.Pinned, make([]byte, layers*WordSize)), f.place(driver.Pinned, make([]byte, count*WordSize))}
				for layer := range layers {
					Words[uintptr](s.Starts, layers)[layer] = start + uintptr(layer*rows*size)
				}
				copy(Words[int](s.Indices, count), indices)
				return s
			}
			f.copyRows(Rows{side(dst, dstRows), side(src, srcRows), layers, count, size}, []int{1, 1000}[i%2])
			got := driver.Bytes(dst, len(want))
			if kinds[0] == driver.GPU {
				got = f.get(dst, len(want))
			}
			expect(t, fmt.Sprintf("%v: rows of %d bytes to %v from %v", f, size, kinds[0], kinds[1]), got, want)
			return nil
		})
	}
}

// exactTable is a table that ends where its allocation does.
func exactTable[T int | uintptr](f *fixture, words []T) uintptr {
	size := len(words) * WordSize
	copy(Words[T](f.staging, len(words)), words)
	return f.put(f.after(0, size), driver.Bytes(f.staging, size))
}

// The rows go from tensors to packed memory, and from there to other tensors.
func TestBoundsOfCopyRows(t *testing.T) {
	const layers = 2
	gathered, scattered := []int{2, 0, 1}, []int{1, 2, 0}
	count := len(gathered)
	onKernelAndTwin(t, func(f *fixture) results {
		for _, size := range []int{1, 2, 12, 24, 528, 4096, 4099, 6160} {
			for _, skew := range []int{0, 8, 3} {
				data := testkit.Noise(layers*count*size, size)
				var dsts, srcs []uintptr
				for layer := range slices.Chunk(data, count*size) {
					dsts, srcs = append(dsts, f.after(skew, len(layer))), append(srcs, f.put(f.after(skew, len(layer)), layer))
				}
				packed := RowSide{Starts: f.after(0, len(data))}
				f.copyRows(Rows{packed, RowSide{exactTable(f, srcs), exactTable(f, gathered)}, layers, count, size}, 1)
				f.copyRows(Rows{RowSide{exactTable(f, dsts), exactTable(f, scattered)}, packed, layers, count, size}, 2)
				for layer, dst := range dsts {
					got := f.get(dst, count*size)
					for i, row := range scattered {
						if !bytes.Equal(got[row*size:][:size], data[(layer*count+gathered[i])*size:][:size]) {
							t.Errorf("row %d of layer %d, of %d bytes at %d, has wrong bytes", row, layer, size, skew)
						}
					}
				}
			}
		}
		return nil
	})
}
