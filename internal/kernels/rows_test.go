package kernels

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func (f *fixture) copyRows(r Rows, blocks int) {
	args := r.Args()
	f.launch(CopyRows, r.Shape(blocks), args[:]...)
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
		got := onKernelAndTwin(t, func(f *fixture) []byte {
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
			return f.read(kinds[0], dst, len(want))
		})
		if !bytes.Equal(got, want) {
			t.Errorf("rows of %d bytes to %v from %v: wrong bytes", size, kinds[0], kinds[1])
		}
	}
}

// exactTable is a table that ends where its allocation does.
func exactTable[T int | uintptr](e exact, words []T) uintptr {
	size := len(words) * WordSize
	copy(Words[T](e.staging, len(words)), words)
	return e.put(e.after(0, size), driver.Bytes(e.staging, size))
}

// The rows go from tensors to packed memory, and from there to other tensors.
func TestBoundsOfCopyRows(t *testing.T) {
	const layers = 2
	gathered, scattered := []int{2, 0, 1}, []int{1, 2, 0}
	count := len(gathered)
	onKernelAndTwin(t, func(f *fixture) []byte {
		e := exactOn(f)
		for _, size := range []int{1, 2, 12, 24, 528, 4096, 4099, 6160} {
			for _, skew := range []int{0, 8, 3} {
				data := testkit.Noise(layers*count*size, size)
				var dsts, srcs []uintptr
				for layer := range slices.Chunk(data, count*size) {
					dsts, srcs = append(dsts, e.after(skew, len(layer))), append(srcs, e.put(e.after(skew, len(layer)), layer))
				}
				packed := RowSide{Starts: e.after(0, len(data))}
				e.copyRows(Rows{packed, RowSide{exactTable(e, srcs), exactTable(e, gathered)}, layers, count, size}, 1)
				e.copyRows(Rows{RowSide{exactTable(e, dsts), exactTable(e, scattered)}, packed, layers, count, size}, 2)
				for layer, dst := range dsts {
					got := e.get(dst, count*size)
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
