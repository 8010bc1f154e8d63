package drivertest

import (
	"errors"
	"fmt"
	"math"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

var memoryCases = []testCase{
	{"Info", testInfo},
	{"Do", testDo},
	{"AllocEveryKind", testAllocEveryKind},
	{"UnknownAddressIsHost", testUnknownAddressIsHost},
	{"AbsurdSizes", testAbsurdSizes},
	{"ManagedMemory", testManagedMemory},
}

const absurdSize = 1 << 50

func (f *fixture) kinds() []driver.Kind {
	kinds := []driver.Kind{driver.GPU, driver.Host, driver.Pinned}
	if f.dev.Supports(driver.FeatureManagedMemory) == nil {
		kinds = append(kinds, driver.Managed)
	}
	return kinds
}

func (f *fixture) wantKind(addr uintptr, want driver.Kind) {
	f.Helper()
	if got, err := f.dev.KindOf(addr); got != want || err != nil {
		f.Errorf("KindOf(%#x) = %v, %v; want %v", addr, got, err, want)
	}
}

func testInfo(f *fixture) {
	info := f.dev.Info()
	if info.Backend == "" || info.Model == "" || info.UUID == "" {
		f.Errorf("Info lacks a name: %+v", info)
	}
	for feature, extension := range map[driver.Feature]any{
		driver.FeatureVirtualMemory: f.optional.VirtualMemory, driver.FeatureDriverPool: f.optional.Pools,
		driver.FeatureManagedMemory: f.optional.ManagedMemory, driver.FeatureKernels: f.optional.Modules,
		driver.FeatureSharing: f.optional.Sharing, driver.FeatureLegacyIPC: f.optional.LegacyIPC,
		driver.FeatureMulticast: f.optional.Multicast, driver.FeatureFabric: f.optional.Fabric,
	} {
		if extension == nil && f.dev.Supports(feature) == nil {
			f.Errorf("%s is supported, and its interface is nil", feature)
		}
	}
	if virtual := f.dev.Supports(driver.FeatureVirtualMemory); (virtual == nil) != (info.PageSize > 0) {
		f.Errorf("the page size is %d, but Supports(virtual memory) = %v", info.PageSize, virtual)
	}
	if free, err := f.dev.Available(); err != nil || free <= 0 || free > info.Memory {
		f.Errorf("Available() = %d, %v on a device of %d bytes", free, err, info.Memory)
	}
	err := f.dev.Supports("no-such-feature")
	if missing, ok := errors.AsType[*driver.UnsupportedError](err); !ok || missing.Reason == "" || missing.Fix == "" {
		f.Errorf("an unknown feature gives %v, want an UnsupportedError with a reason and a fix", err)
	}
}

func testDo(f *fixture) {
	failure := errors.New("failure")
	f.wantError("Do", f.dev.Do(func() error { return failure }), failure)
	func() {
		defer func() {
			if recover() == nil {
				f.Error("Do swallowed a panic")
			}
		}()
		f.ok(f.dev.Do(func() error { panic(failure) }))
	}()
	f.ok(f.dev.Do(func() error {
		return f.dev.Do(func() error {
			_, err := f.dev.Available()
			return err
		})
	}))
}

func testAllocEveryKind(f *fixture) {
	for _, kind := range f.kinds() {
		for _, size := range []int{1, 1000, 2*bytesize.MiB + 1} {
			what := fmt.Sprintf("%d bytes of %s memory", size, kind)
			addr := f.alloc(kind, size)
			if addr == 0 || addr%256 != 0 {
				f.Errorf("%s lie at %#x, want a multiple of 256", what, addr)
			}
			if unit := f.dev.Granularity(kind, size); unit <= 0 {
				f.Errorf("%s have granularity %d", what, unit)
			}
			for _, offset := range []int{0, size / 2, size - 1} {
				f.wantKind(addr+uintptr(offset), kind)
			}
			data := pattern(size)
			if kind == driver.GPU {
				f.write(addr, data)
				f.wantBytes(what, addr, data)
			} else {
				copy(driver.Bytes(addr, size), data)
				f.wantHostBytes(what, addr, data)
			}
		}
	}
}

func testUnknownAddressIsHost(f *fixture) {
	addr, err := hostmem.Alloc(1)
	f.ok(err)
	f.wantKind(addr, driver.Host)
	f.ok(hostmem.Free(addr, 1))
}

func testAbsurdSizes(f *fixture) {
	for _, kind := range f.kinds() {
		for _, size := range []int{absurdSize, math.MaxInt} {
			_, err := f.dev.Alloc(kind, size)
			f.wantError(fmt.Sprintf("%d bytes of %s memory", size, kind), err, driver.ErrOutOfMemory)
		}
	}
	addr := f.alloc(driver.GPU, 64)
	f.write(addr, pattern(64))
	f.wantBytes("after running out of memory", addr, pattern(64))
}

func testManagedMemory(f *fixture) {
	f.need(driver.FeatureManagedMemory)
	const size = 64 * bytesize.KiB
	addr, want := f.alloc(driver.Managed, size), pattern(size)
	copy(driver.Bytes(addr, size), want)
	for advice := range driver.Advice(driver.AdviceCount) {
		f.ok(f.optional.Advise(addr, size, advice))
	}
	f.ok(f.optional.Advise(addr, size, driver.AdviseNone))
	f.ok(f.optional.Prefetch(f.main, addr, size, driver.GPU))
	f.ok(f.dev.Fill(f.main, addr, 0, 1, size/2))
	f.ok(f.optional.Prefetch(f.main, addr, size, driver.Host))
	f.sync(f.main)
	clear(want[:size/2])
	f.wantHostBytes("after migrating", addr, want)
}
