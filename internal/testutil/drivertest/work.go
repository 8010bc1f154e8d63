package drivertest

import (
	"encoding/binary"
	"fmt"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
)

var workCases = []testCase{
	{"CopyBetweenKinds", testCopyBetweenKinds},
	{"CopyIsAsynchronous", testCopyIsAsynchronous},
	{"CopyRows", testCopyRows},
	{"CopyBatch", testCopyBatch},
	{"Fill", testFill},
	{"AnyGoroutine", testAnyGoroutine},
}

func testCopyBetweenKinds(f *fixture) {
	const size = 4099
	route := []driver.Kind{driver.GPU, driver.GPU}
	if f.dev.Supports(driver.FeatureManagedMemory) == nil {
		route = append(route, driver.Managed, driver.Managed, driver.Pinned, driver.Managed, driver.GPU)
	}
	route = append(route, driver.Pinned)
	stops := []uintptr{f.staged(pattern(size))}
	for i, kind := range route {
		stops = append(stops, f.alloc(kind, size+i)+uintptr(i)) // each aligned differently
	}
	for i := range route {
		f.ok(f.dev.Copy(f.main, stops[i+1], stops[i], size))
	}
	f.sync(f.main)
	f.wantHostBytes("bytes sent through every kind", stops[len(route)], pattern(size))
}

func testCopyIsAsynchronous(f *fixture) {
	const size = 4096
	device, src, dst := f.alloc(driver.GPU, size), f.staged(repeated(1, size)), f.staged(repeated(2, size))
	release := f.stall(f.main)
	f.ok(f.dev.Copy(f.main, device, src, size))
	f.ok(f.dev.Copy(f.main, dst, device, size))
	pause()
	f.wantHostBytes("the destination during the stall", dst, repeated(2, size))
	copy(driver.Bytes(src, size), pattern(size))
	release()
	f.sync(f.main)
	f.wantHostBytes("the source as it was at the copy's turn", dst, pattern(size))
}

func testCopyRows(f *fixture) {
	const size = 4096
	source, dst, onDevice := pattern(size), f.alloc(driver.GPU, size), f.alloc(driver.GPU, size)
	f.write(onDevice, source)
	for _, src := range []uintptr{f.staged(source), onDevice} {
		for _, r := range []driver.Rows{
			{DstPitch: 64, SrcPitch: 64, Width: 64, Count: 8},
			{DstPitch: 37, SrcPitch: 101, Width: 13, Count: 30},
			{DstPitch: 3, SrcPitch: 1, Width: 1, Count: 1000},
			{DstPitch: 1 << 40, SrcPitch: 1 << 40, Width: 100, Count: 1},
		} {
			r.Dst, r.Src = dst+1, src+2
			want := repeated(0, size)
			for row := range r.Count {
				copy(want[1+row*r.DstPitch:], source[2+row*r.SrcPitch:][:r.Width])
			}
			f.ok(f.dev.Fill(f.main, dst, 0, 1, size))
			f.ok(f.dev.CopyRows(f.main, r))
			f.wantBytes(fmt.Sprintf("%+v", r), dst, want)
		}
	}
}

func testCopyBatch(f *fixture) {
	const count, piece = 9, 4099
	const size = count * piece
	src, first, second, dst := f.staged(repeated(1, size)), f.alloc(driver.GPU, size), f.alloc(driver.GPU, size), f.staged(repeated(2, size))
	var list driver.Copies
	rotateThrice := func() {
		for _, hop := range [][2]uintptr{{first, src}, {second, first}, {dst, second}} {
			list.Reset()
			for i := range uintptr(count) {
				list.Add(hop[0]+i*piece, hop[1]+(i+1)%count*piece, piece)
			}
			f.ok(f.dev.CopyBatch(f.main, &list))
		}
	}
	rotateThrice() // CUDA may wait for every stream when it first loads a kernel of its own.
	f.sync(f.main)
	copy(driver.Bytes(dst, size), repeated(2, size))
	release := f.stall(f.main)
	rotateThrice()
	clear(list.Dsts)
	pause()
	f.wantHostBytes("the destination during the stall", dst, repeated(2, size))
	want := pattern(size)
	copy(driver.Bytes(src, size), want)
	release()
	f.sync(f.main)
	f.wantHostBytes("the source as it was at the batch's turn", dst, append(want[3*piece:], want[:3*piece]...))
}

func testFill(f *fixture) {
	const size = 8192
	addr := f.alloc(driver.GPU, size)
	for width, value := range map[int]uint32{1: 0xa1, 2: 0xb2a1, 4: 0xd4c3b2a1} {
		for _, count := range []int{1, 1001} {
			want, element := pattern(size), binary.LittleEndian.AppendUint32(nil, value)[:width]
			f.write(addr, want)
			for i := range count {
				copy(want[(i+1)*width:], element)
			}
			f.ok(f.dev.Fill(f.main, addr+uintptr(width), value, width, count))
			f.wantBytes(fmt.Sprintf("%d elements of width %d", count, width), addr, want)
		}
	}
}

func testAnyGoroutine(f *fixture) {
	const goroutines, size = 64, 64
	addr, want := f.alloc(driver.GPU, goroutines*size), []byte{}
	streams := []driver.Stream{f.main, f.stream(), f.stream()}
	var group sync.WaitGroup
	errs := make([]error, goroutines)
	for i := range goroutines {
		want = append(want, repeated(byte(i+1), size)...)
		s, e := streams[i%len(streams)], f.event(false)
		group.Go(func() {
			if errs[i] = f.dev.Fill(s, addr+uintptr(i*size), uint32(i+1), 1, size); errs[i] == nil {
				errs[i] = f.dev.Record(e, s)
			}
			if errs[i] == nil {
				errs[i] = f.dev.Await(f.Context(), e)
			}
		})
	}
	group.Wait()
	for _, err := range errs {
		f.ok(err)
	}
	f.wantBytes("fills from many goroutines", addr, want)
}
