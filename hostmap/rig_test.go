package hostmap_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap"
	"github.com/gpumem/gpumem/hostmap/internal/numa"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// mapper adds the allocator under test to the rig.
type mapper struct {
	testdev.Rig
	a   *hostmap.Allocator
	cfg hostmap.Config
}

// everyPath runs test with the chosen and the managed path on the test device, and the mapped ones on stand-ins.
func everyPath(t *testing.T, test func(*mapper)) {
	t.Run("auto", func(t *testing.T) { test(newMapper(t, testdev.Open(t), hostmap.Config{})) })
	t.Run("managed", func(t *testing.T) { test(newMapper(t, testdev.Open(t), hostmap.Config{Path: hostmap.Managed})) })
	t.Run("numa on a stand-in", func(t *testing.T) {
		test(newMapper(t, openOn(t, numaMachine(t, standin.Config{}), nil), hostmap.Config{Path: hostmap.NUMA}))
	})
	t.Run("gdrcopy on a stand-in", func(t *testing.T) {
		lib := standin.New(t, standin.Config{})
		cfg := forceGDR(lib.NewGDRCopy(standin.GDRConfig{}))
		test(newMapper(t, openOn(t, lib, func(d driver.Device) driver.Device { return misaligned{d} }), cfg))
	})
}

func forceGDR(g *standin.GDRCopy) hostmap.Config {
	return hostmap.Config{Path: hostmap.GDRCopy, GDRCopyLibrary: g.Path}
}

// numaMachine poses this machine's node 0 as the GPU's memory.
func numaMachine(t *testing.T, cfg standin.Config) *standin.Driver {
	lib := standin.New(t, cfg)
	needNodeZero(t)
	lib.SetMemoryNode(0)
	return lib
}

// misaligned gives GPU memory the least alignment that a driver may.
type misaligned struct{ driver.Device }

func (d misaligned) Alloc(kind driver.Kind, size int) (uintptr, error) {
	if kind != driver.GPU {
		return d.Device.Alloc(kind, size)
	}
	addr, err := d.Device.Alloc(kind, size+256)
	return addr + 256, err
}

func (d misaligned) Free(kind driver.Kind, addr uintptr, size int) error {
	if kind != driver.GPU {
		return d.Device.Free(kind, addr, size)
	}
	return d.Device.Free(kind, addr-256, size+256)
}

func openOn(t *testing.T, lib *standin.Driver, wrap func(driver.Device) driver.Device) *gpumem.Device {
	return testdev.OpenNamed(t, "cuda:0", testdev.Options{Library: lib.Path, Wrap: wrap})
}

func newMapper(tb testing.TB, dev *gpumem.Device, cfg hostmap.Config) *mapper {
	tb.Helper()
	r := testdev.Rig{Dev: dev}.For(tb)
	a, err := hostmap.New(r.Ctx, dev, cfg)
	r.OK(err)
	return &mapper{r.On(r.NewStream()), a, cfg}
}

func second[T any](_ T, err error) error { return err }

// noise differs at each call.
func noise(size int) []byte { return testkit.Noise(size, rand.Int()) }

// alloc frees the block at the end of the test, unless the test has.
func (r *mapper) alloc(size int) *hostmap.Block {
	r.Helper()
	b, err := r.a.Alloc(size)
	r.OK(err)
	r.Cleanup(func() { _ = b.Free() })
	return b
}

// put writes and flushes.
func (r *mapper) put(b *hostmap.Block, offset int, data []byte) {
	r.Helper()
	r.OK(second(b.WriteAt(data, int64(offset))))
	r.OK(r.a.Flush(r.Ctx, b.Range(offset, len(data))))
}

func (r *mapper) ptr(b *hostmap.Block) uintptr { r.Helper(); return r.Ptr(b.Buffer()) }

func (r *mapper) deviceHas(b *hostmap.Block, want []byte) { r.Helper(); r.Holds(b.Buffer(), want) }

func (r *mapper) hostHas(b *hostmap.Block, want []byte) {
	r.Helper()
	got := make([]byte, b.Len())
	r.OK(second(b.ReadAt(got, 0)))
	direct, err := b.Bytes()
	r.OK(err)
	if !bytes.Equal(got, want) || !bytes.Equal(direct, want) {
		r.Errorf("the CPU's side of a block of %d bytes is wrong", b.Len())
	}
}

func needNodeZero(t *testing.T) {
	const size = 64 << 10
	addr, err := hostmem.Alloc(size)
	must.Pass(t, err)
	err = numa.Place(addr, size, 0)
	must.Pass(t, hostmem.Free(addr, size))
	if errors.Is(err, errors.ErrUnsupported) {
		t.Skip(err)
	}
	must.Pass(t, err)
}
