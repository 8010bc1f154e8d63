package hostmap_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// reflect replaces each of 256 words w with 256 - w: in a kernel on a GPU, and in a function on the host device.
func (r *mapper) reflect(b gpumem.Buffer) {
	if r.OnHost() {
		r.OK(r.S.Run(func(data [][]byte) error {
			for word := range slices.Chunk(data[0], 4) {
				binary.LittleEndian.PutUint32(word, 256-binary.LittleEndian.Uint32(word))
			}
			return nil
		}, b))
		return
	}
	image, err := os.ReadFile("testdata/reflect.ptx")
	r.OK(err)
	module, err := r.Dev.LoadModule(image)
	r.OK(err)
	kernel, err := module.Kernel("reflect")
	r.OK(err)
	r.OK(r.S.Launch(kernel, gpumem.LaunchConfig{Grid: gpumem.Dim3{X: 1}, Block: gpumem.Dim3{X: 256}}, b))
}

func TestKernelReadsAndWrites(t *testing.T) {
	everyPath(t, func(r *mapper) {
		if strings.Contains(r.Name(), "stand-in") {
			r.Skip("the stand-in runs no PTX")
		}
		b := r.alloc(1024)
		words, err := b.Bytes()
		r.OK(err)
		var want []byte
		for i := range uint32(256) {
			binary.LittleEndian.PutUint32(words[4*i:], i)
			want = binary.LittleEndian.AppendUint32(want, 256-i)
		}
		r.OK(r.a.Flush(r.Ctx, b.All()))
		r.reflect(b.Buffer())
		r.OK(r.a.Fetch(r.Ctx, r.S, b.All()))
		r.hostHas(b, want)
	})
}

func TestScatteredRangesBothWays(t *testing.T) {
	everyPath(t, func(r *mapper) {
		var blocks []*hostmap.Block
		var model [][]byte
		for _, size := range []int{1, 40, 5000, 60000, 65537, 3 << 20} {
			blocks, model = append(blocks, r.alloc(size)), append(model, noise(size))
			r.put(blocks[len(blocks)-1], 0, model[len(model)-1])
		}
		// The ranges overlap, touch, repeat and are sometimes empty.
		change := func(write func(b *hostmap.Block, data []byte, offset int64) (int, error)) (ranges []hostmap.Range) {
			for range 100 {
				i := rand.N(len(blocks))
				b, offset := blocks[i], rand.N(blocks[i].Len())
				data := noise(rand.N(min(b.Len()-offset, 700) + 1))
				r.OK(second(write(b, data, int64(offset))))
				copy(model[i][offset:], data)
				half := len(data) / 2
				ranges = append(ranges, b.Range(offset, half), b.Range(offset+half, len(data)-half), b.Range(offset, half))
			}
			return ranges
		}
		r.OK(r.a.Flush(r.Ctx, change((*hostmap.Block).WriteAt)...))
		for i, b := range blocks {
			r.deviceHas(b, model[i])
		}
		r.OK(r.a.Fetch(r.Ctx, r.S, change(func(b *hostmap.Block, data []byte, offset int64) (int, error) {
			return b.Buffer().WriterAt(r.Ctx, r.S).WriteAt(data, offset)
		})...))
		for i, b := range blocks {
			r.hostHas(b, model[i])
		}
	})
}

func TestOnlyTheRangesNamedMove(t *testing.T) {
	everyPath(t, func(r *mapper) {
		// Odd bytes are the CPU's, and even ones the device's. Each hands its own over while the other's are changed.
		const size = 64
		b := r.alloc(size)
		for _, flushFirst := range []bool{true, false} {
			want := noise(size)
			var odd, even []hostmap.Range
			for i := 0; i < size; i += 2 {
				r.OK(second(b.Buffer().WriterAt(r.Ctx, r.S).WriteAt(want[i:i+1], int64(i))))
				r.OK(second(b.WriteAt(want[i+1:i+2], int64(i+1))))
				even, odd = append(even, b.Range(i, 1)), append(odd, b.Range(i+1, 1))
			}
			r.OK(r.S.Sync(r.Ctx))
			if flushFirst {
				r.OK(r.a.Flush(r.Ctx, odd...))
			}
			r.OK(r.a.Fetch(r.Ctx, r.S, even...))
			r.hostHas(b, want)
			r.OK(r.a.Flush(r.Ctx, odd...))
			r.deviceHas(b, want)
		}
	})
}

// The first half is flushed for work on a stalled stream. The second is flushed with it, changed and flushed again.
func TestFlushIsOverWhenItReturns(t *testing.T) {
	everyPath(t, func(r *mapper) {
		const half = 512
		b, want := r.alloc(2*half), noise(2*half)
		seen, err := r.S.Alloc(half)
		r.OK(err)
		defer seen.Free()
		first, err := b.Buffer().Slice(0, half)
		r.OK(err)
		r.put(b, 0, noise(2*half))
		r.OK(seen.CopyFrom(r.S, first))
		r.deviceHas(b, must.Get(b.Bytes())) // A GPU loads what copies need now, and not during the stall.
		stalled := testdev.NewStream(r, r.Dev)
		resume := testdev.Stall(r, stalled)

		r.put(b, 0, want)
		r.OK(seen.CopyFrom(stalled, first))
		copy(want[half:], noise(half))
		r.put(b, half, want[half:])
		r.deviceHas(b, want)

		resume()
		got := make([]byte, half)
		r.OK(second(seen.ReaderAt(r.Ctx, stalled).ReadAt(got, 0)))
		if !bytes.Equal(got, want[:half]) {
			r.Error("the stalled work missed the flush before it")
		}
		r.deviceHas(b, want)
	})
}

func TestFetchWaitsAndCanBeCancelled(t *testing.T) {
	everyPath(t, func(r *mapper) {
		b, source := r.alloc(256), r.alloc(256)
		before, after := noise(256), noise(256)
		r.put(b, 0, before)
		r.put(source, 0, after)
		r.OK(r.alloc(256).Buffer().CopyFrom(r.S, source.Buffer())) // A GPU loads what copies need before the stall.
		r.OK(r.S.Sync(r.Ctx))
		resume := testdev.Stall(r, r.S)
		r.OK(b.Buffer().CopyFrom(r.S, source.Buffer()))
		brief, cancel := context.WithTimeout(r.Ctx, 10*time.Millisecond)
		defer cancel()
		r.Is(r.a.Fetch(brief, r.S, b.All()), context.DeadlineExceeded)
		r.hostHas(b, before)
		resume()
		r.OK(r.a.Fetch(r.Ctx, r.S, b.All()))
		r.hostHas(b, after)
	})
}

func TestManyGoroutines(t *testing.T) {
	everyPath(t, func(r *mapper) {
		var group sync.WaitGroup
		for range 6 {
			s := testdev.NewStream(r, r.Dev)
			group.Go(func() {
				for range 20 {
					if err := roundTrip(r.Ctx, r.a, s, 1+rand.N(20000)); err != nil {
						r.Error(err)
						return
					}
				}
			})
		}
		group.Wait()
	})
}

func TestMirrorFlushIsOneLaunch(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	r := newMapper(t, openOn(t, lib, nil), hostmap.Config{Path: hostmap.Mirror})
	blocks := []*hostmap.Block{r.alloc(1 << 20), r.alloc(1 << 20)}
	var ranges []hostmap.Range
	for i := range 1000 {
		ranges = append(ranges, blocks[i%2].Range(1000*i, 256))
	}
	launches, copies := lib.Calls("cuLaunchKernel"), lib.Calls("cuMemcpyAsync")
	must.Pass(t, r.a.Flush(r.Ctx, ranges...))
	if launches, copies = lib.Calls("cuLaunchKernel")-launches, lib.Calls("cuMemcpyAsync")-copies; launches != 1 || copies != 0 {
		t.Errorf("%d launches and %d copies", launches, copies)
	}
	if standin.Race() {
		return
	}
	data := noise(256)
	garbage := testing.AllocsPerRun(300, func() {
		must.Pass(t, second(blocks[0].WriteAt(data, 0)))
		must.Pass(t, r.a.Flush(r.Ctx, ranges...))
		must.Pass(t, r.a.Flush(r.Ctx, blocks[0].Range(0, 64)))
	})
	if garbage > 0 {
		t.Errorf("a write and two flushes made %v allocations", garbage)
	}
}

func TestMappedFlushCallsNoDriver(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	gdr := lib.NewGDRCopy(standin.GDRConfig{})
	r := newMapper(t, openOn(t, lib, nil), forceGDR(gdr))
	b, data := r.alloc(4096), noise(4096)
	calls, copies := lib.Calls(""), gdr.Copies()
	r.put(b, 0, data)
	r.hostHas(b, data)
	if calls, copies = lib.Calls("")-calls, gdr.Copies()-copies; calls != 0 || copies != 2 {
		t.Errorf("%d driver calls and %d of GDRCopy's copies", calls, copies)
	}
	copy(must.Get(b.Bytes()), noise(4096))
	must.Pass(t, r.a.Flush(r.Ctx, b.All()))
	r.deviceHas(b, must.Get(b.Bytes()))
}
