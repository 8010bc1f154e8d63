package drivertest

import (
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

var virtualCases = []testCase{
	{"WorkSpansMappings", testWorkSpansMappings},
	{"RowsSpanMappings", testRowsSpanMappings},
	{"MovedPageKeepsBytes", testMovedPageKeepsBytes},
	{"PageAtTwoAddresses", testPageAtTwoAddresses},
	{"MappingOutlivesPageHandle", testMappingOutlivesPageHandle},
	{"PagesOfSeveralSizes", testPagesOfSeveralSizes},
	{"AbsurdPage", testAbsurdPage},
}

func (f *fixture) pageSize() int {
	f.Helper()
	f.need(driver.FeatureVirtualMemory)
	return f.dev.Info().PageSize
}

func (f *fixture) reserve(size int) uintptr {
	f.Helper()
	addr, err := f.optional.Reserve(size)
	f.ok(err)
	f.later(func() error { return f.optional.Unreserve(addr, size) })
	if addr%uintptr(f.pageSize()) != 0 {
		f.Fatalf("the reservation at %#x is not aligned to a page", addr)
	}
	return addr
}

func (f *fixture) page(size int) driver.Page {
	f.Helper()
	page, err := f.optional.CreatePage(size)
	f.ok(err)
	f.later(func() error { return f.optional.ReleasePage(page) })
	return page
}

// mapped maps a page of each size, one after another. It grants them in one call, and later unmaps them in one.
func (f *fixture) mapped(sizes ...int) uintptr {
	f.Helper()
	total := 0
	for _, size := range sizes {
		total += size
	}
	base := f.reserve(total)
	next := base
	for _, size := range sizes {
		f.ok(f.optional.Map(next, size, f.page(size)))
		next += uintptr(size)
	}
	f.later(func() error { return f.optional.Unmap(base, total) })
	f.ok(f.optional.Grant(base, total))
	return base
}

func testWorkSpansMappings(f *fixture) {
	size := f.pageSize()
	base, want := f.mapped(size, size, size), pattern(3*size)
	f.write(base, want)
	f.ok(f.dev.Fill(f.main, base+uintptr(size-100), 0, 1, 200))
	clear(want[size-100 : size+100])
	f.wantBytes("three pages", base, want)
	f.wantKind(base+uintptr(2*size+1), driver.GPU)
}

func testRowsSpanMappings(f *fixture) {
	const pitch, width, count, offset = 2 * bytesize.MiB, 16, 32, 512
	size := f.pageSize()
	base := f.mapped(slices.Repeat([]int{size}, bytesize.RoundUp(count*pitch, size)/size)...)
	stamps := pattern(count * width)
	rows := driver.Rows{Dst: base + offset, DstPitch: pitch, Src: f.staged(stamps), SrcPitch: width, Width: width, Count: count}
	f.ok(f.dev.CopyRows(f.main, rows))
	f.wantBytes("the last row", base+offset+(count-1)*pitch, stamps[(count-1)*width:])

	back := f.staged(repeated(0, len(stamps)))
	f.ok(f.dev.CopyRows(f.main, driver.Rows{Dst: back, DstPitch: width, Src: base + offset, SrcPitch: pitch, Width: width, Count: count}))
	f.sync(f.main)
	f.wantHostBytes("gathered rows", back, stamps)
}

func testMovedPageKeepsBytes(f *fixture) {
	size := f.pageSize()
	here, elsewhere, page, want := f.reserve(2*size), f.reserve(size), f.page(size), pattern(size)
	for i, addr := range []uintptr{here, here + uintptr(size), elsewhere, here} {
		f.ok(f.optional.Map(addr, size, page))
		f.ok(f.optional.Grant(addr, size))
		if i == 0 {
			f.write(addr, want)
		}
		f.wantBytes("the moved page", addr, want)
		f.ok(f.optional.Unmap(addr, size))
	}
}

func testPageAtTwoAddresses(f *fixture) {
	size := f.pageSize()
	first, second, page, want := f.reserve(size), f.reserve(size), f.page(size), pattern(size)
	for _, addr := range []uintptr{first, second} {
		f.ok(f.optional.Map(addr, size, page))
		f.ok(f.optional.Grant(addr, size))
	}
	f.later(func() error { return f.optional.Unmap(second, size) })
	src, throughFirst, throughSecond := f.staged(want), f.alloc(driver.Pinned, size), f.alloc(driver.Pinned, size)
	f.ok(f.dev.Copy(f.main, first, src, size))
	f.ok(f.dev.Copy(f.main, throughSecond, second, size))
	f.ok(f.dev.Fill(f.main, second, 0, 1, 64))
	f.ok(f.dev.Copy(f.main, throughFirst, first, size))
	f.sync(f.main)
	f.ok(f.optional.Unmap(first, size))
	f.wantHostBytes("read through the second address", throughSecond, want)
	clear(want[:64])
	f.wantHostBytes("read through the first address", throughFirst, want)

	f.ok(f.dev.Fill(f.main, second+64, 0, 1, 64))
	clear(want[:128])
	f.wantBytes("the address that is left", second, want)
}

func testMappingOutlivesPageHandle(f *fixture) {
	size := f.pageSize()
	addr := f.reserve(size)
	page, err := f.optional.CreatePage(size)
	f.ok(err)
	f.ok(f.optional.Map(addr, size, page))
	f.later(func() error { return f.optional.Unmap(addr, size) })
	f.ok(f.optional.Grant(addr, size))
	f.write(addr, pattern(size))
	f.ok(f.optional.ReleasePage(page))
	f.wantBytes("the released page", addr, pattern(size))
}

func testPagesOfSeveralSizes(f *fixture) {
	size := f.pageSize()
	base, want := f.mapped(size, 2*size, size), pattern(4*size)
	f.write(base, want)
	middle := base + uintptr(size)
	f.ok(f.optional.Unmap(middle, 2*size))
	f.ok(f.optional.Map(middle, size, f.page(size)))
	f.ok(f.optional.Map(middle+uintptr(size), size, f.page(size)))
	f.ok(f.optional.Grant(middle, 2*size))
	f.ok(f.dev.Fill(f.main, middle, 0, 1, 2*size))
	clear(want[size : 3*size])
	f.wantBytes("after replacing the middle", base, want)
}

func testAbsurdPage(f *fixture) {
	_, err := f.optional.CreatePage(bytesize.RoundUp(2*f.dev.Info().Memory, f.pageSize()))
	f.wantError("a page of twice the device's memory", err, driver.ErrOutOfMemory)
}
