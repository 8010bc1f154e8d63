package safetensors_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/safetensors"
)

func expected() (cases map[string]map[string]digest) {
	if err := json.Unmarshal(must.Get(os.ReadFile("testdata/expected.json")), &cases); err != nil {
		panic(err)
	}
	return cases
}

func TestCasesLoadIntoEveryKind(t *testing.T) {
	s, a := newStream(t)
	for name, want := range expected() {
		path := filepath.Join("testdata", name)
		if want == nil {
			_, err := safetensors.Open(path)
			wantError(t, err, name)
			continue
		}
		for _, kind := range everyKind {
			if got := digestsOf(t, s, a.Device().Allocator(kind), open(t, path)); !reflect.DeepEqual(got, want) {
				t.Errorf("%s in %v memory: got %v, want %v", name, kind, got, want)
			}
		}
	}
}

func TestUnalignedDataIsAlignedOnTheDevice(t *testing.T) {
	s, a := newStream(t)
	const header = `{"u":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},"none":{"dtype":"F8_E4M3","shape":[0],"data_offsets":[3,3]},` +
		`"nil":{"dtype":"F32","shape":[0],"data_offsets":[3,3]},"f":{"dtype":"F32","shape":[],"data_offsets":[3,7]}}`
	for padding := range 8 {
		m := must.Get(read(fileOf(fmt.Sprintf("%s%*s", header, padding, ""), []byte{1, 2, 3, 0, 0, 0xc0, 0x3f})))
		tensors := must.Get(m.Load(t.Context(), s, a))
		value := make([]float32, 1)
		must.Pass(t, gpumem.Download(t.Context(), s, value, tensors["f"]))
		if value[0] != 1.5 || tensors["f"].Rank() != 0 || must.Get(tensors["f"].Ptr(s))%256 != 0 ||
			!bytes.Equal(download(t, s, tensors["u"]), []byte{1, 2, 3}) || tensors["none"].Rank() != 1 || len(tensors) != 4 {
			t.Errorf("with %d spaces: %v holding %v", padding, tensors, value)
		}
		must.Pass(t, tensors.Free())
	}
}

func TestChoosingAndProgress(t *testing.T) {
	s, a := newStream(t)
	big := noise(9<<20 + 5)
	m := must.Get(read(encode(rawBytes("a", noise(3)), rawBytes("big", big), rawBytes("c", noise(7)), rawBytes("d", noise(1)))))
	var reports [][2]int
	tensors := must.Get(m.Load(t.Context(), s, a, safetensors.WithNames("c", "big", "c", "a"),
		safetensors.WithFilter(func(info safetensors.Info) bool { return info.Name != "a" }),
		safetensors.WithProgress(func(done, total int) { reports = append(reports, [2]int{done, total}) })))
	defer tensors.Free()
	if names := slices.Sorted(maps.Keys(tensors)); !slices.Equal(names, []string{"big", "c"}) || !bytes.Equal(download(t, s, tensors["big"]), big) {
		t.Errorf("loaded %v, or the wrong bytes", names)
	}
	total := len(big) + 7
	if len(reports) < 4 || reports[0] != [2]int{0, total} || reports[len(reports)-1] != [2]int{total, total} {
		t.Errorf("the progress was %v", reports)
	}
	if none := must.Get(m.Load(t.Context(), s, a, safetensors.WithNames())); len(none) != 0 {
		t.Errorf("no names gave %v", none)
	}
}

func TestChecksComeBeforeMemory(t *testing.T) {
	s, pool := newStream(t)
	a := must.Get(pool.Device().NewAllocator(gpumem.AllocatorConfig{Limit: 4 << 20}))
	m := must.Get(read(encode(rawBytes("a", noise(3<<20)), rawBytes("b", noise(3<<20)))))
	_, err := m.Load(t.Context(), s, a)
	if wantError(t, err, "need 6.0 MiB", "limit"); !errors.Is(err, gpumem.ErrOutOfMemory) {
		t.Errorf("%v is not ErrOutOfMemory", err)
	}
	_, err = m.Load(t.Context(), s, a, safetensors.WithNames("a", "x\x1b"))
	wantError(t, err, `no tensor "x\x1b"`)
	for want, parts := range map[string][]safetensors.Part{
		"no dimension 1": {safetensors.Split(1, 0, 2)}, "no rank 2": {safetensors.Split(0, 2, 2)}, "no rank 0": {safetensors.Split(0, 0, 0)},
		"outside": {safetensors.Range(-1, 3<<20, 1), safetensors.Range(0, -1, 1), safetensors.Range(0, 1, -1)},
	} {
		for _, part := range parts {
			_, err = m.Load(t.Context(), s, a, everyPart(part))
			wantError(t, err, want, `"a"`)
		}
	}
	_, err = m.Load(t.Context(), nil, a)
	wantError(t, err, "stream is nil")
	_, err = m.Load(t.Context(), s, nil)
	wantError(t, err, "allocator is nil")
	m.Close()
	if _, err = m.Load(t.Context(), s, a); !errors.Is(err, gpumem.ErrClosed) {
		t.Errorf("a closed model gave %v", err)
	}
	if stats := a.Stats(); stats.PeakReserved != 0 {
		t.Errorf("memory was taken: %v", stats)
	}
}

type readerFunc func(p []byte, offset int64) (int, error)

func (f readerFunc) ReadAt(p []byte, offset int64) (int, error) { return f(p, offset) }

func TestAModelThatCanNeverFitIsNotRead(t *testing.T) {
	s, pool := newStream(t)
	refused := func(a *gpumem.Allocator, count, size int, want string) {
		t.Helper()
		var members []string
		for i := range count {
			members = append(members, fmt.Sprintf(`"%d":["U8",[%d],[%d,%d]]`, i, size, i*size, (i+1)*size))
		}
		header := fileOf("{"+strings.Join(members, ",")+"}", nil)
		m := must.Get(safetensors.NewModel(readerFunc(func(p []byte, offset int64) (int, error) {
			if offset >= int64(len(header)) {
				return 0, errors.New("the data was read")
			}
			copy(p, header[offset:])
			return len(p), nil
		}), int64(len(header)+count*size)))
		_, err := m.Load(t.Context(), s, a)
		if wantError(t, err, "never fit", want); !errors.Is(err, gpumem.ErrOutOfMemory) || a.Stats().PeakReserved != 0 {
			t.Errorf("got %v and %v", err, a.Stats())
		}
	}
	allocator := func(config gpumem.AllocatorConfig) *gpumem.Allocator {
		a := must.Get(pool.Device().NewAllocator(config))
		must.Pass(t, a.SetEvictor(func(gpumem.Shortfall) bool { return false })) // No evictor can help.
		return a
	}
	refused(allocator(gpumem.AllocatorConfig{Limit: 4 << 20}), 2, 3<<20, "limit to at least 6.0 MiB")
	refused(allocator(gpumem.AllocatorConfig{Budget: must.Get(gpumem.NewBudget(4 << 20))}), 2, 3<<20, "budget to at least 6.0 MiB")
	if pool.Device().Require(gpumem.FeatureVirtualMemory) == nil {
		refused(allocator(gpumem.AllocatorConfig{Limit: 3 << 20}), 2, 5<<18, "at least 4.0 MiB") // whole pages
	}
	refused(allocator(gpumem.AllocatorConfig{Kind: gpumem.Host, Limit: 4096}), 32, 1, "at least 8.0 KiB") // alignment
	refused(allocator(gpumem.AllocatorConfig{}), 2, pool.Device().Info().Memory/2+1, "the device has")
	if total := hostmem.Total(); total > 0 {
		refused(allocator(gpumem.AllocatorConfig{Kind: gpumem.Host}), total>>26+1, 1<<26, "the machine has")
	}
}

func TestAModelThatJustFitsIsLoaded(t *testing.T) {
	s, pool := newStream(t)
	file := encode(rawBytes("a", noise(1)), rawBytes("b", nil), rawBytes("c", noise(255)), rawBytes("d", noise(2<<20-512)))
	m := must.Get(read(file))
	for _, config := range []gpumem.AllocatorConfig{
		{}, {ChunkSize: 2 << 20}, {Strategy: gpumem.Direct}, {Strategy: gpumem.DriverPool},
		{Kind: gpumem.Host, ChunkSize: 2 << 20}, {Kind: gpumem.Pinned, Strategy: gpumem.Direct},
	} {
		load := func(config gpumem.AllocatorConfig) (reserved int) {
			a, err := pool.Device().NewAllocator(config)
			if errors.Is(err, errors.ErrUnsupported) {
				return 0
			}
			must.Pass(t, err)
			tensors, err := m.Load(t.Context(), s, a)
			if err != nil {
				t.Errorf("with %+v: %v", config, err)
			}
			reserved = a.Stats().PeakReserved
			must.Pass(t, errors.Join(tensors.Free(), a.Close()))
			return reserved
		}
		config.Limit = load(config)
		config.Budget = must.Get(gpumem.NewBudget(config.Limit))
		load(config)
	}
}

func TestAModelLargerThanTheDeviceFailsAtOnce(t *testing.T) {
	s, a := newStream(t)
	half := int64(a.Device().Info().Memory/2 + 1)
	header := fileOf(fmt.Sprintf(`{"a":["U8",[%d],[0,%[1]d]],"b":["U8",[%[1]d],[%[1]d,%d]]}`, half, 2*half), nil)
	m := must.Get(safetensors.NewModel(readerFunc(func(p []byte, offset int64) (int, error) {
		copy(p, header[min(offset, int64(len(header))):])
		return len(p), nil
	}), int64(len(header))+2*half))
	if _, err := m.Load(t.Context(), s, a); !errors.Is(err, gpumem.ErrOutOfMemory) || a.Stats().PeakReserved != 0 {
		t.Errorf("got %v and %v", err, a.Stats())
	}
}

func TestFailedLoadsFreeEverything(t *testing.T) {
	s, a := newStream(t)
	file, broken := encode(rawBytes("a", noise(1<<20)), rawBytes("b", noise(5<<20))), errors.New("broken")
	for _, want := range []error{broken, io.ErrUnexpectedEOF, context.Canceled} {
		ctx, cancel := context.WithCancel(t.Context())
		m := must.Get(safetensors.NewModel(readerFunc(func(p []byte, offset int64) (int, error) {
			switch {
			case offset < 3<<20:
			case errors.Is(want, context.Canceled):
				cancel()
			case errors.Is(want, io.ErrUnexpectedEOF):
				return 0, io.EOF
			default:
				return 0, want
			}
			return bytes.NewReader(file).ReadAt(p, offset)
		}), int64(len(file))))
		if tensors, err := m.Load(ctx, s, a); !errors.Is(err, want) || tensors != nil || a.Stats().InUse != 0 {
			t.Errorf("got %v and %v, want %v and nothing in use", err, a.Stats(), want)
		}
		cancel()
	}
}

func TestLoadWaitsForTheStreamUntilCancelled(t *testing.T) {
	s, a := newStream(t)
	m := must.Get(read(encode(rawBytes("a", noise(100)))))
	digestsOf(t, s, a, m) // CUDA may wait for every stream the first time
	resume := testdev.Stall(t, s)
	defer time.AfterFunc(5*time.Second, resume).Stop()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	defer cancel()
	if _, err := m.Load(ctx, s, a); !errors.Is(err, context.DeadlineExceeded) || a.Stats().InUse != 0 {
		t.Errorf("got %v and %v", err, a.Stats())
	}
}

func TestAChangedFileIsRefused(t *testing.T) {
	s, a := newStream(t)
	path := filepath.Join(folderOf(t, map[string][]byte{"w": encode(rawBytes("a", noise(100)))}), "w")
	m := open(t, path)
	// The first report comes after the checks.
	_, err := m.Load(t.Context(), s, a, safetensors.WithProgress(func(int, int) { _ = os.WriteFile(path, encode(rawBytes("b", noise(200))), 0o666) }))
	wantError(t, err, "has changed")
	allocs := a.Stats().Allocs
	_, err = m.Load(t.Context(), s, a)
	if wantError(t, err, "has changed"); a.Stats().Allocs != allocs || a.Stats().InUse != 0 {
		t.Errorf("memory was taken: %v", a.Stats())
	}
}

func TestLoadIntoViews(t *testing.T) {
	s, a := newStream(t)
	m := must.Get(read(encode(rawBytes("q", []byte{1, 2, 3}), rawBytes("k", []byte{4, 5}), rawBytes("unused", []byte{6}))))
	fused := must.Get(gpumem.AsTensor(must.Get(a.Alloc(s, 7, gpumem.WithZeros())), dtype.Uint8, 7))
	defer fused.Free()
	view := func(start, count int) gpumem.Tensor { return must.Get(fused.Slice(start, count)) }
	freed := must.Get(a.NewTensor(s, dtype.Uint8, 2))
	must.Pass(t, freed.Free())
	for want, k := range map[string]gpumem.Tensor{
		"uint8 [2], and its destination is uint8 [3]": view(4, 3),
		"its destination is int8":                     must.Get(gpumem.AsTensor(view(4, 2).Buffer(), dtype.Int8, 2)),
		"overlap":                                     view(3, 2),
		"freed":                                       freed,
		"zero value":                                  {},
	} {
		wantError(t, m.LoadInto(t.Context(), s, safetensors.Tensors{"q": view(1, 3), "k": k}), want, `"k"`)
	}
	wantError(t, m.LoadInto(t.Context(), s, safetensors.Tensors{"q": view(1, 3), "v": view(4, 2)}), `no tensor "v"`)
	wantError(t, m.LoadInto(t.Context(), s, safetensors.Tensors{"q": view(1, 3)}, safetensors.WithNames("q", "k")), `"k" has no destination`)
	if got := download(t, s, fused); !bytes.Equal(got, make([]byte, 7)) {
		t.Fatalf("refused loads wrote %v", got)
	}
	must.Pass(t, m.LoadInto(t.Context(), s, safetensors.Tensors{"q": view(1, 3), "k": view(4, 2)}))
	must.Pass(t, m.LoadInto(t.Context(), s, safetensors.Tensors{"q": view(6, 1)}, everyPart(safetensors.Split(0, 1, 3))))
	if got := download(t, s, fused); !bytes.Equal(got, []byte{0, 1, 2, 3, 4, 5, 2}) {
		t.Errorf("got %v", got)
	}
}

func TestEachDriverCallMayFail(t *testing.T) {
	folder := t.TempDir()
	path, old := filepath.Join(folder, "saved"), []byte("the old file")
	want := []stored{rawBytes("a", noise(5)), rawBytes("b", noise(2<<20+1))}
	m := must.Get(read(encode(want...)))
	testdev.Sweep(t, func(dev *gpumem.Device) error {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		tensors, err := m.Load(t.Context(), s, dev.Allocator(gpumem.GPU))
		if err != nil {
			return err
		}
		defer tensors.Free()
		must.Pass(t, os.WriteFile(path, old, 0o666))
		err = safetensors.Save(t.Context(), s, path, tensors)
		saved := must.Get(os.ReadFile(path))
		if len(must.Get(os.ReadDir(folder))) != 1 || err != nil && !bytes.Equal(saved, old) ||
			err == nil && !bytes.HasSuffix(saved, slices.Concat(want[0].data, want[1].data)) {
			return fmt.Errorf("the wrong files are left after %s", fmt.Sprint(err))
		}
		return err
	})
}

func TestNilContextAndModelDoNotPanic(t *testing.T) {
	s, a := newStream(t)
	var noContext context.Context
	m, path := must.Get(read(fileOf(`{"a":`+twoBytes+`}`, noise(2)))), filepath.Join(t.TempDir(), "w.safetensors")
	_, loadErr := m.Load(noContext, s, a)
	for _, err := range []error{
		loadErr, m.LoadInto(noContext, s, nil), safetensors.Save(noContext, s, path, nil), safetensors.Write(noContext, s, io.Discard, nil),
	} {
		wantError(t, err, "the context is nil")
	}
	m, _ = safetensors.Open(path)
	if _, found := m.Lookup("a"); found || m.Len()+m.Size()+len(m.Metadata())+len(slices.Collect(m.All())) != 0 {
		t.Error("the model of a failed Open lists something")
	}
}
