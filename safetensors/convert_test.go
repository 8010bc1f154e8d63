package safetensors_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/format/elemtext"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/safetensors"
)

var (
	floatTypes = []dtype.Type{dtype.Float32, dtype.Float16, dtype.BFloat16}
	everyKind  = []gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed}
)

// counting is numbers that every float type holds exactly, so the same count in another type is their conversion. Rounding
// is for the tests of the kernel, and those against PyTorch.
func counting(elem dtype.Type, count int) []byte {
	const period = 251
	var data []byte
	for i := range period {
		switch x := float32(i - 100); elem {
		case dtype.Float32:
			data = binary.LittleEndian.AppendUint32(data, math.Float32bits(x))
		case dtype.Float16:
			data = binary.LittleEndian.AppendUint16(data, uint16(dtype.ToF16(x)))
		default:
			data = binary.LittleEndian.AppendUint16(data, uint16(dtype.ToBF16(x)))
		}
	}
	return bytes.Repeat(data, count/period+1)[:count*elem.Bits()/8]
}

func floats(name string, elem dtype.Type, shape ...int) stored {
	return stored{name, elemtext.SafetensorsName(elem), append([]int{}, shape...), counting(elem, volume(shape))}
}

// unaligned is a file whose first tensor starts at an odd offset.
func unaligned(tensors ...stored) []byte {
	file := encode(tensors...)
	end := 8 + int(binary.LittleEndian.Uint64(file))
	return fileOf(string(file[8:end])+" "[:1-end%2], file[end:])
}

// everySource opens a file in each of the ways that the loader tells apart.
func everySource(t *testing.T, file []byte, test func(r testdev.Rig, m *safetensors.Model, opt safetensors.LoadOption)) {
	rig, path := testdev.NewRig(t), filepath.Join(folderOf(t, map[string][]byte{"w": file}), "w")
	t.Run("cached", func(t *testing.T) { test(rig.For(t), open(t, path), safetensors.WithDirectIO(false)) })
	t.Run("direct", func(t *testing.T) {
		m, direct := open(t, path), safetensors.WithDirectIO(true)
		tensors, err := m.Load(t.Context(), rig.S, rig.Dev.Allocator(gpumem.Host), direct)
		if errors.Is(err, errors.ErrUnsupported) {
			t.Skip("no direct I/O here:", err)
		}
		must.Pass(t, errors.Join(err, tensors.Free()))
		test(rig.For(t), m, direct)
	})
	t.Run("one pass", func(t *testing.T) {
		test(rig.For(t), openFS(t, &limitedFS{files: oneFile(file), offers: "Read"}, "w"), nil)
	})
	t.Run("HTTP", func(t *testing.T) {
		server := httptest.NewServer(http.FileServerFS(oneFile(file)))
		defer server.Close()
		fsys, name, err := httpfs.New(t.Context(), server.URL+"/w")
		must.Pass(t, err)
		defer fsys.Close()
		test(rig.For(t), openFS(t, fsys, name), nil)
	})
}

func TestLoadConvertsFloatsAndPassesTheRest(t *testing.T) {
	others := []stored{{"f64", "F64", []int{3}, noise(24)}, {"f8", "F8_E4M3", []int{5}, noise(5)}, {"i32", "I32", []int{2}, noise(8)}}
	converted := []stored{
		floats("long", dtype.Float32, 1<<19+77), floats("f16", dtype.Float16, 7, 9), floats("bf16", dtype.BFloat16, 4099),
		floats("scalar", dtype.Float32), floats("empty", dtype.Float16, 0, 3),
	}
	everySource(t, unaligned(slices.Concat(converted, others)...), func(r testdev.Rig, m *safetensors.Model, source safetensors.LoadOption) {
		for i, kind := range append(slices.Clone(everyKind), gpumem.GPU, gpumem.GPU) {
			to, done, total := floatTypes[i%len(floatTypes)], 0, 0
			tensors, err := m.Load(r.Ctx, r.S, r.Dev.Allocator(kind), source, safetensors.WithDType(to),
				safetensors.WithProgress(func(d, all int) { done, total = d, all }))
			r.OK(err)
			for _, want := range converted {
				if got := tensors[want.name]; got.DType() != to || !slices.Equal(got.Shape(), want.shape) {
					r.Fatalf("%s as %v is %v", want.name, to, got)
				}
				r.Holds(tensors[want.name].Buffer(), counting(to, volume(want.shape)))
			}
			for _, want := range others {
				r.Holds(tensors[want.name].Buffer(), want.data)
			}
			if done != m.Size() || total != m.Size() {
				r.Errorf("progress ended at %d of %d, and the file has %d", done, total, m.Size())
			}
			r.OK(tensors.Free())
		}
	})
}

// Neighbours share a read, and these are too many to share a staging slot.
func TestManySmallTensorsAreConverted(t *testing.T) {
	var all []stored
	for i := range 40 {
		all = append(all, floats(fmt.Sprint(i), dtype.Float16, i))
	}
	everySource(t, unaligned(all...), func(r testdev.Rig, m *safetensors.Model, source safetensors.LoadOption) {
		tensors, err := m.Load(r.Ctx, r.S, r.Dev.Allocator(gpumem.GPU), source, safetensors.WithDType(dtype.Float32))
		r.OK(err)
		for i := range all {
			r.Holds(tensors[fmt.Sprint(i)].Buffer(), counting(dtype.Float32, i))
		}
		r.OK(tensors.Free())
	})
}

func TestLoadIntoConvertsToEachDestination(t *testing.T) {
	r := testdev.NewRig(t)
	for _, from := range floatTypes {
		m, dst := must.Get(read(encode(floats("float32", from, 5), floats("float16", from, 5), floats("bfloat16", from, 5)))), safetensors.Tensors{}
		for _, to := range floatTypes {
			dst[to.String()] = r.Tensor(gpumem.GPU, to, 5)
		}
		r.OK(m.LoadInto(r.Ctx, r.S, dst, safetensors.WithConversion(), safetensors.WithDType(dtype.Float16)))
		for _, to := range floatTypes {
			r.Holds(dst[to.String()].Buffer(), counting(to, 5))
		}
	}
}

func TestDestinationsThatDoNotSuitAreRefusedUntouched(t *testing.T) {
	r := testdev.NewRig(t)
	m := must.Get(read(encode(rawBytes("first", []byte{1}), floats("w", dtype.Float32, 2, 3), stored{"ids", "I32", []int{1}, noise(4)},
		stored{"odd", "F4", []int{2, 3}, noise(3)}, stored{"even", "F4", []int{2, 2}, noise(2)})))
	type options = []safetensors.LoadOption
	both := options{safetensors.WithConversion(), safetensors.WithCorners()}
	first := r.Tensor(gpumem.GPU, dtype.Uint8, 1)
	r.Write(first.Buffer(), []byte{9})
	for _, c := range []struct {
		name  string
		elem  dtype.Type
		shape []int
		opts  options
		want  string
	}{
		{"w", dtype.BFloat16, []int{2, 3}, both[1:], "gives float32 [2 3], and its destination is bfloat16 [2 3]; pass WithConversion"},
		{"w", dtype.Float32, []int{2, 3}, options{safetensors.WithDType(dtype.Float16)}, "gives float16 [2 3]"},
		{"w", dtype.Float32, []int{2, 4}, both[:1], "pass WithCorners"},
		{"w", dtype.Float64, []int{2, 3}, both, "only among float32, float16 and bfloat16"},
		{"ids", dtype.Float32, []int{1}, both, "only among"},
		{"w", dtype.Float32, []int{9, 2}, both, "does not fit"},
		{"w", dtype.Float32, []int{6}, both, "does not reshape"},
		{"odd", dtype.Float4E2M1, []int{2, 4}, both, "inside a byte"},
		{"even", dtype.Float4E2M1, []int{2, 3}, both, "inside a byte"},
		{"odd", dtype.Float4E2M1, []int{2, 3}, append(options{safetensors.WithParts(func(t safetensors.Info) safetensors.Part {
			return safetensors.Range(0, 0, 1)
		})}, both...), "inside a byte"},
		{"w", dtype.Int8, []int{2, 3}, options{safetensors.WithDType(dtype.Int8)}, "cannot convert to int8"},
	} {
		dst := safetensors.Tensors{"first": first, c.name: r.Tensor(gpumem.GPU, c.elem, c.shape...)}
		wantError(t, m.LoadInto(r.Ctx, r.S, dst, c.opts...), c.want)
	}
	r.Holds(first.Buffer(), []byte{9})
}

func TestTheFitCheckCountsConvertedBytes(t *testing.T) {
	r := testdev.NewRig(t)
	a := r.NewAllocator(gpumem.AllocatorConfig{Limit: 2 << 20, Strategy: gpumem.Direct})
	_, err := must.Get(read(encode(floats("w", dtype.Float16, 1<<20)))).Load(r.Ctx, r.S, a, safetensors.WithDType(dtype.Float32))
	if r.Fails(err, gpumem.ErrOutOfMemory, "need 4.0 MiB"); a.Stats().PeakReserved != 0 {
		t.Errorf("the refused load took memory: %v", a.Stats())
	}
	tensors, err := must.Get(read(encode(floats("w", dtype.Float32, 1<<20)))).Load(r.Ctx, r.S, a, safetensors.WithDType(dtype.Float16))
	r.OK(err, tensors.Free())
}

func TestAConversionFollowsTheStreamsWork(t *testing.T) {
	r := testdev.NewRig(t)
	r.OK(r.Dev.Preload())
	m := must.Get(read(encode(floats("w", dtype.Float32, 100))))
	for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Pinned} {
		w, loaded, started := r.Tensor(kind, dtype.Float16, 100), make(chan error), make(chan struct{}, 2)
		resume := r.Stall(r.S)
		r.OK(w.Buffer().Fill(r.S, 0))
		go func() {
			loaded <- m.LoadInto(r.Ctx, r.S, safetensors.Tensors{"w": w}, safetensors.WithConversion(),
				safetensors.WithProgress(func(int, int) { started <- struct{}{} }))
		}()
		<-started
		r.StillWaits(r.S)
		resume()
		r.OK(<-loaded)
		r.Holds(w.Buffer(), counting(dtype.Float16, 100))
	}
}

func TestEachDriverCallOfAConversionMayFail(t *testing.T) {
	m := must.Get(read(encode(floats("a", dtype.Float32, 5), floats("b", dtype.Float16, 1000))))
	testdev.Sweep(t, func(dev *gpumem.Device) error {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		tensors, err := m.Load(t.Context(), s, dev.Allocator(gpumem.GPU), safetensors.WithDType(dtype.BFloat16))
		if err != nil {
			return err
		}
		got, err := testdev.ReadAll(t.Context(), s, tensors["b"].Buffer())
		if err == nil {
			err = testkit.Compare(got, counting(dtype.BFloat16, 1000))
		}
		return errors.Join(err, tensors.Free())
	})
}
