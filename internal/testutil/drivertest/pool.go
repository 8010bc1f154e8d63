package drivertest

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

var poolCases = []testCase{
	{"PoolKeepsMemoryUntilTrimmed", testPoolKeepsMemoryUntilTrimmed},
	{"PoolReusesOnOneStream", testPoolReusesOnOneStream},
	{"PoolFreeIsStreamOrdered", testPoolFreeIsStreamOrdered},
	{"PoolOutOfMemory", testPoolOutOfMemory},
}

const blockSize = 4 * bytesize.MiB

func (f *fixture) pool() driver.Pool {
	f.Helper()
	f.need(driver.FeatureDriverPool)
	p, err := f.optional.NewPool()
	f.ok(err)
	f.later(func() error { return f.optional.DestroyPool(p) })
	return p
}

func (f *fixture) block(p driver.Pool, s driver.Stream) uintptr {
	f.Helper()
	addr, err := f.optional.PoolAlloc(p, s, blockSize)
	f.ok(err)
	return addr
}

func (f *fixture) usage(p driver.Pool) driver.PoolUsage {
	f.Helper()
	usage, err := f.optional.PoolUsage(p)
	f.ok(err)
	return usage
}

func testPoolKeepsMemoryUntilTrimmed(f *fixture) {
	p, other := f.pool(), f.stream()
	addr := f.block(p, f.main)
	f.write(addr, pattern(blockSize))
	f.wantKind(addr+blockSize-1, driver.GPU)
	f.ok(f.optional.TrimPool(p, 0))
	f.wantBytes("a live block after a trim", addr, pattern(blockSize))
	live := f.usage(p)
	if live.Used != blockSize || live.Reserved < blockSize || live.PeakReserved < live.Reserved {
		f.Errorf("with %d bytes live, the usage is %+v", blockSize, live)
	}

	f.ok(f.optional.PoolFree(p, other, addr))
	f.sync(other)
	f.ok(f.optional.TrimPool(p, live.Reserved))
	if got := f.usage(p); got.Used != 0 || got.Reserved != live.Reserved {
		f.Errorf("after the free, the usage is %+v; want none used and %d reserved", got, live.Reserved)
	}
	f.ok(f.optional.TrimPool(p, 0))
	if got, want := f.usage(p), (driver.PoolUsage{PeakReserved: live.PeakReserved}); got != want {
		f.Errorf("after the trim, the usage is %+v, want %+v", got, want)
	}
}

func testPoolReusesOnOneStream(f *fixture) {
	p := f.pool()
	f.ok(f.optional.PoolFree(p, f.main, f.block(p, f.main)))
	warm := f.usage(p).Reserved
	release := f.stall(f.main)
	for range 2 + warm/blockSize {
		f.ok(f.optional.PoolFree(p, f.main, f.block(p, f.main)))
	}
	release()
	f.sync(f.main)
	if got := f.usage(p).PeakReserved; got != warm {
		f.Errorf("one block at a time reserved %d bytes, want the first block's %d", got, warm)
	}
}

// A driver may hand the same address to another stream if it makes that stream wait, so this checks bytes.
func testPoolFreeIsStreamOrdered(f *fixture) {
	p, other, result := f.pool(), f.stream(), f.alloc(driver.Pinned, blockSize)
	first, spare := f.block(p, f.main), f.block(p, other)
	f.ok(f.dev.Fill(f.main, first, 1, 1, blockSize))
	f.ok(f.dev.Fill(other, spare, 0, 1, blockSize))
	f.ok(f.optional.PoolFree(p, other, spare)) // so that the pool need not grow during the stall
	f.sync(other)

	release := f.stall(f.main)
	f.ok(f.dev.Copy(f.main, result, first, blockSize))
	f.ok(f.optional.PoolFree(p, f.main, first))
	second := f.block(p, other)
	f.ok(f.dev.Fill(other, second, 2, 1, blockSize))
	pause()
	release()
	f.ok(f.optional.PoolFree(p, other, second))
	f.sync(f.main)
	f.sync(other)
	f.wantHostBytes("a block read before its free", result, repeated(1, blockSize))
}

func testPoolOutOfMemory(f *fixture) {
	p := f.pool()
	_, err := f.optional.PoolAlloc(p, f.main, absurdSize)
	f.wantError("an absurd block", err, driver.ErrOutOfMemory)
	f.ok(f.optional.PoolFree(p, f.main, f.block(p, f.main)))
	f.sync(f.main)
}
