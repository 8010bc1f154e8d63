package drivertest

import (
	"os"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

var sharingCases = []testCase{
	{"ImportOutlivesExport", testImportOutlivesExport},
	{"WordsOrderStreams", testWordsOrderStreams},
	{"CPUReleasesWaitAcrossWrap", testCPUReleasesWaitAcrossWrap},
	{"WordsInGPUMemory", testWordsInGPUMemory},
}

func (f *fixture) imported(page driver.Page, size int, writable bool) uintptr {
	f.Helper()
	file, err := f.optional.ExportPage(page, writable)
	f.ok(err)
	defer file.Close()
	twin, err := f.optional.ImportPage(file, size)
	f.ok(err)
	addr := f.reserve(size)
	f.ok(f.optional.Map(addr, size, twin))
	f.later(func() error { return f.optional.Unmap(addr, size) })
	f.ok(f.optional.ReleasePage(twin))
	if writable {
		f.ok(f.optional.Grant(addr, size))
	} else {
		f.ok(f.optional.GrantRead(addr, size))
	}
	return addr
}

func testImportOutlivesExport(f *fixture) {
	f.need(driver.FeatureSharing)
	size := 2 * f.pageSize()
	page, err := f.optional.CreateSharedPage(size)
	f.ok(err)
	writer, reader := f.imported(page, size, true), f.imported(page, size, false)
	f.ok(f.optional.ReleasePage(page))
	data := pattern(size)
	f.write(writer, data)
	f.wantBytes("the read-only mapping", reader, data)
}

// sharedWords maps one page twice, as two processes would.
func (f *fixture) sharedWords() (views [2]driver.Words) {
	f.Helper()
	f.need(driver.FeatureSharing)
	size := os.Getpagesize()
	file, err := shm.Create("words", size)
	f.ok(err)
	defer file.Close()
	for i := range views {
		addr, err := shm.Map(file, size)
		f.ok(err)
		f.later(func() error { return shm.Unmap(addr, size) })
		views[i], err = f.dev.RegisterWords(addr, size)
		f.ok(err)
		f.later(func() error { return f.dev.UnregisterWords(views[i]) })
	}
	return views
}

func testWordsOrderStreams(f *fixture) {
	const count = 2*driver.MaxWordOps + 3
	views, other := f.sharedWords(), f.stream()
	var waits, stores []driver.WordOp
	for i := range count {
		waits = append(waits, driver.WordOp{Offset: 4 * i, Value: uint32(i + 1), Wait: true})
		stores = append(stores, driver.WordOp{Offset: 4 * i, Value: uint32(i + 1)})
	}
	f.ok(f.dev.QueueWords(other, views[1], stores[:count-1]))
	f.ok(f.dev.QueueWords(f.main, views[0], waits))
	defer shm.CounterAt(views[0].Host + 4*(count-1)).Raise(count)
	passed := f.record(f.main)
	time.Sleep(grace)
	f.wantDone("before the last store", passed, false)
	f.ok(f.dev.QueueWords(other, views[1], stores[count-1:]))
	f.await(passed)
	f.sync(other)
}

func testCPUReleasesWaitAcrossWrap(f *fixture) {
	views := f.sharedWords()
	word := shm.CounterAt(views[1].Host)
	for _, target := range []uint32{1 << 31, 0} {
		word.Store(target - 1)
		f.ok(f.dev.QueueWords(f.main, views[0], []driver.WordOp{{Value: target, Wait: true}}))
		passed := f.record(f.main)
		time.Sleep(grace)
		f.wantDone("one short of the value", passed, false)
		word.Raise(target + 1)
		f.await(passed)
	}
}

func testWordsInGPUMemory(f *fixture) {
	addr := f.alloc(driver.GPU, 8)
	f.write(addr, repeated(0, 8))
	ops := []driver.WordOp{{Offset: 4, Value: 0x04030201}, {Offset: 4, Value: 1, Wait: true}}
	f.ok(f.dev.QueueWords(f.main, driver.Words{Device: addr, Size: 8}, ops))
	f.wantBytes("the stored word", addr, []byte{0, 0, 0, 0, 1, 2, 3, 4})
}
