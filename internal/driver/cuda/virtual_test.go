package cuda

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

// mapNew maps pages from create side by side.
func (f fixture) mapNew(create func(size int) (driver.Page, error), count int) uintptr {
	f.t.Helper()
	size := f.info.PageSize
	start, err := f.Reserve(count * size)
	f.ok(err)
	f.later(func() error { return f.Unreserve(start, count*size) })
	for i := range count {
		page, err := create(size)
		f.ok(err)
		addr := start + uintptr(i*size)
		f.ok(f.Map(addr, size, page))
		f.later(func() error { return f.Unmap(addr, size) })
		f.ok(f.ReleasePage(page))
		f.ok(f.Grant(addr, size))
	}
	return start
}

func (f fixture) checkRDMA() {
	want := f.hasAttribute(cu.DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) &&
		f.hasAttribute(cu.DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
	f.t.Log("the driver offers RDMA on pages:", want)
	creators := map[string]func(int) (driver.Page, error){"private": f.CreatePage, "shared": f.CreateSharedPage}
	if f.Supports(driver.FeatureFabric) == nil {
		creators["fabric"] = f.CreateFabricPage
	}
	for name, create := range creators {
		addr := f.mapNew(create, 1)
		capable, err := fetch(f.Device, func(c cu.Caller, capable *uint64) cu.Status {
			return c.PointerGetAttribute(ffi.Addr(c.Frame, capable), cu.POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, addr)
		})
		if f.ok(err); (capable != 0) != want {
			f.t.Errorf("the driver says %d for RDMA on a %s page, want %t", capable, name, want)
		}
	}
}

func TestPagesAreRDMACapable(t *testing.T) {
	for name, cfg := range map[string]standin.Config{"standin": {}, "standin without RDMA": {NoRDMA: true}} {
		t.Run(name, func(t *testing.T) {
			f, lib := openStandIn(t, cfg)
			lib.SetFabric(standin.Working)
			f.checkRDMA()
		})
	}
	t.Run("gpu", func(t *testing.T) { open(t, gpuOrdinal(t), "").checkRDMA() })
}

func TestBackingOf(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		page := uintptr(f.info.PageSize)
		whole, private, shared := f.alloc(driver.GPU, 4*f.info.PageSize), f.mapNew(f.CreatePage, 2), f.mapNew(f.CreateSharedPage, 2)
		for name, c := range map[string]struct {
			addr uintptr
			want driver.Backing
		}{
			"an allocation":  {whole + page, driver.Backing{End: whole + 4*page}},
			"a private page": {private + 256, driver.Backing{Mapped: true, End: private + page}},
			"a shared page":  {shared + page, driver.Backing{Mapped: true, Exportable: true, End: shared + 2*page}},
		} {
			if got, err := f.BackingOf(c.addr); err != nil || got != c.want {
				t.Errorf("%s: got %+v, %v; want %+v", name, got, err, c.want)
			}
		}
	})
}

func TestOpenToPeerCoversEarlierAndLaterMappings(t *testing.T) {
	owner, lib := openStandIn(t, standin.Config{GPUs: 2})
	user, size := open(t, 1, lib.Path), owner.info.PageSize
	gone, err := owner.Reserve(size)
	owner.ok(err)
	page, err := owner.CreatePage(size)
	owner.ok(err)
	owner.ok(errors.Join(owner.Map(gone, size, page), owner.ReleasePage(page), owner.Unmap(gone, size), owner.Unreserve(gone, size)))

	earlier := owner.mapNew(owner.CreatePage, 2)
	user.ok(user.EnablePeer(owner.AsPeer()))
	owner.ok(owner.OpenToPeer(user.AsPeer()))
	later := owner.mapNew(owner.CreatePage, 2)

	s, dst := user.stream(), user.alloc(driver.GPU, 2*size)
	for _, src := range []uintptr{earlier, later} {
		user.ok(user.CopyFromPeer(s, dst, owner.AsPeer(), src, 2*size)) // The stand-in refuses a page that is not granted.
	}
	user.sync(s)
}
