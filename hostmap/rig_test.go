package hostmap_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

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

// rig is an allocator with its device and a stream.
type rig struct {
	*testing.T
	ctx context.Context
	dev *gpumem.Device
	s   *gpumem.Stream
	a   *hostmap.Allocator
	cfg hostmap.Config
}

// everyPath runs test with the chosen and the managed path on the test device, and the mapped ones on stand-ins.
func everyPath(t *testing.T, test func(*rig)) {
	t.Run("auto", func(t *testing.T) { test(newRig(t, testdev.Open(t), hostmap.Config{})) })
	t.Run("managed", func(t *testing.T) { test(newRig(t, testdev.Open(t), hostmap.Config{Path: hostmap.Managed})) })
	t.Run("numa on a stand-in", func(t *testing.T) {
		test(newRig(t, openOn(t, numaMachine(t, standin.Config{}), nil), hostmap.Config{Path: hostmap.NUMA}))
	})
	t.Run("gdrcopy on a stand-in", func(t *testing.T) {
		lib := standin.New(t, standin.Config{})
		cfg := forceGDR(lib.NewGDRCopy(standin.GDRConfig{}))
		test(newRig(t, openOn(t, lib, func(d driver.Device) driver.Device { return misaligned{d} }), cfg))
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
	t.Helper()
	dev, err := testdev.OpenCore("cuda:0", testdev.Options{Library: lib.Path, Wrap: wrap})
	must.Pass(t, err)
	t.Cleanup(func() { must.Pass(t, dev.Close()) })
	return (*gpumem.Device)(dev)
}

func newRig(t *testing.T, dev *gpumem.Device, cfg hostmap.Config) *rig {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	t.Cleanup(cancel)
	a, err := hostmap.New(ctx, dev, cfg)
	must.Pass(t, err)
	return &rig{T: t, ctx: ctx, dev: dev, s: testdev.NewStream(t, dev), a: a, cfg: cfg}
}

func is(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

func says(t testing.TB, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func second[T any](_ T, err error) error { return err }

// noise differs at each call.
func noise(size int) []byte { return testkit.Noise(size, rand.Int()) }

// alloc frees the block at the end of the test, unless the test has.
func (r *rig) alloc(size int) *hostmap.Block {
	r.Helper()
	b, err := r.a.Alloc(size)
	must.Pass(r, err)
	r.Cleanup(func() { _ = b.Free() })
	return b
}

// put writes and flushes.
func (r *rig) put(b *hostmap.Block, offset int, data []byte) {
	r.Helper()
	must.Pass(r, second(b.WriteAt(data, int64(offset))))
	must.Pass(r, r.a.Flush(r.ctx, b.Range(offset, len(data))))
}

func (r *rig) ptr(b *hostmap.Block) uintptr {
	r.Helper()
	ptr, err := b.Buffer().Ptr(r.s)
	must.Pass(r, err)
	return ptr
}

func (r *rig) deviceHas(b *hostmap.Block, want []byte) {
	r.Helper()
	got := make([]byte, b.Len())
	must.Pass(r, second(b.Buffer().ReaderAt(r.ctx, r.s).ReadAt(got, 0)))
	if !bytes.Equal(got, want) {
		r.Errorf("the device's side of a block of %d bytes is wrong", b.Len())
	}
}

func (r *rig) hostHas(b *hostmap.Block, want []byte) {
	r.Helper()
	got := make([]byte, b.Len())
	must.Pass(r, second(b.ReadAt(got, 0)))
	direct, err := b.Bytes()
	must.Pass(r, err)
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
