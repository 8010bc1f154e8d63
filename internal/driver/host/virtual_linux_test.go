package host

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestMappingRules(t *testing.T) {
	d, s := open(t, Config{})
	addr, small, large := must.Get(d.Reserve(4*pageSize)), must.Get(d.CreatePage(pageSize)), must.Get(d.CreatePage(2*pageSize))
	must.Do(d.Map(addr, 2*pageSize, large))

	wantError(t, d.Map(addr+pageSize, pageSize, small), "already mapped")
	wantError(t, d.Map(addr+2*pageSize, pageSize, large), "only as a whole")
	wantError(t, d.Map(addr+2*pageSize+4096, pageSize, small), "not a multiple")
	wantError(t, d.Map(addr+3*pageSize, 2*pageSize, large), "not within one reservation")
	wantError(t, d.Fill(s, addr, 0, 1, 1), "not been granted")
	wantError(t, d.Grant(addr, 3*pageSize), "not mapped")
	wantError(t, d.Grant(addr, pageSize), "part of a mapping")
	wantError(t, d.Unmap(addr+pageSize, pageSize), "part of a mapping")
	wantError(t, d.Unreserve(addr, 2*pageSize), "not a whole reservation")
	wantError(t, d.Unreserve(addr, 4*pageSize), "still mapped")
	wantError(t, errorOf(d.CreatePage(4096)), "not a multiple")
	wantError(t, errorOf(d.Reserve(1<<60)), "out of memory")
	must.Do(d.ReleasePage(small))
	wantError(t, d.ReleasePage(small), "destroyed")
	wantError(t, d.Close(), "reservations: 1, pages: 1, mappings: 1")
}

func TestPagesAreSparseAndPunchedOut(t *testing.T) {
	const size = bytesize.TiB
	d, s := open(t, Config{Capacity: size})
	wantBacked := func(when string, least, most, available int) {
		t.Helper()
		var stat unix.Stat_t
		must.Do(unix.Fstat(d.file.fd, &stat))
		if backed := int(stat.Blocks) * 512; backed < least || backed > most || must.Get(d.Available()) != available {
			t.Errorf("%s: %d bytes are backed and %d available", when, backed, must.Get(d.Available()))
		}
	}
	addr, page := must.Get(d.Reserve(size)), must.Get(d.CreatePage(size))
	must.Do(errors.Join(d.Map(addr, size, page), d.Grant(addr, size), d.Fill(s, addr+size/2, 1, 1, 1), drain(t, d, s)))
	must.Do(d.ReleasePage(page))
	wantBacked("released but mapped", 1, pageSize, 0)
	must.Do(d.Unmap(addr, size))
	wantBacked("unmapped", 0, 0, size)
}

func TestRunningOutOfMappings(t *testing.T) {
	d, _ := open(t, Config{})
	d.maxBoundaries = 10
	addr := must.Get(d.Reserve(100 * pageSize))
	for i := range uintptr(50) { // these share one kernel mapping
		must.Do(d.Map(addr+i*pageSize, pageSize, must.Get(d.CreatePage(pageSize))))
	}
	page := must.Get(d.CreatePage(pageSize))
	for i := range uintptr(4) {
		must.Do(d.Map(addr+(60+2*i)*pageSize, pageSize, page))
	}
	wantError(t, d.Map(addr+80*pageSize, pageSize, page), "vm.max_map_count")
	must.Do(d.Unmap(addr, 50*pageSize))
	must.Do(d.Map(addr+80*pageSize, pageSize, page))
}

func TestFaultInAFunctionLosesTheDevice(t *testing.T) {
	d, s := open(t, Config{})
	addr := must.Get(d.Reserve(pageSize))
	must.Do(d.Map(addr, pageSize, must.Get(d.CreatePage(pageSize))))
	must.Do(d.Run(s, func() { driver.Bytes(addr, 1)[0] = 1 }))
	wantError(t, drain(t, d, s), "device lost: illegal address")
}
