package cuda

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

func TestWorkCrossesTheEdgesOfPieces(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		const size = 2*testPiece + bytesize.MiB
		f.ok(f.Supports(driver.FeatureHugePinning))
		s, gpu, src, dst := f.stream(), f.alloc(driver.GPU, size), f.alloc(driver.Pinned, size), f.alloc(driver.Pinned, size)
		in, out := driver.Bytes(src, size), driver.Bytes(dst, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(in)

		f.ok(errors.Join(f.Copy(s, gpu, src+3, size-3), f.Copy(s, dst+3, gpu, size-3)))
		f.sync(s)
		if !bytes.Equal(in[3:], out[3:]) {
			t.Error("a copy over two edges changed the bytes")
		}

		// Edges fall inside a row, then between rows; the last pitch is above the stand-in's limit.
		for _, r := range []struct{ width, pitch, count int }{{9999, 10_000, 900}, {16, 4096, 2200}, {64, testPiece - 9, 3}} {
			clear(out)
			want := make([]byte, size)
			for row := range r.count {
				copy(want[row*r.pitch:][:r.width], in[row*r.pitch:])
			}
			f.ok(f.CopyRows(s, driver.Rows{Dst: gpu, DstPitch: r.width, Src: src, SrcPitch: r.pitch, Width: r.width, Count: r.count}))
			f.ok(f.CopyRows(s, driver.Rows{Dst: dst, DstPitch: r.pitch, Src: gpu, SrcPitch: r.width, Width: r.width, Count: r.count}))
			f.sync(s)
			if !bytes.Equal(out, want) {
				t.Errorf("rows %+v changed the bytes", r)
			}
		}

		f.ok(errors.Join(f.Fill(s, gpu, 0x04030201, 4, size/4), f.Copy(s, dst, gpu, size)))
		f.sync(s)
		if !bytes.Equal(out, bytes.Repeat([]byte{1, 2, 3, 4}, size/4)) {
			t.Error("a fill over two edges is wrong")
		}
	})
}

func TestPinningRollsBackAtEveryCall(t *testing.T) {
	const size = 2*testPiece + 1
	for _, result := range []cu.Result{cu.ERROR_OUT_OF_MEMORY, cu.ERROR_UNKNOWN} {
		f, lib := openStandIn(t, standin.Config{LargestRegistration: testPiece})
		before := lib.Live()
		for nth := 1; ; nth++ {
			lib.Fail("", nth, int(result))
			addr, err := f.Alloc(driver.Pinned, size)
			if lib.FailurePending() {
				lib.Fail("", 0, 0)
				if live := lib.Live(); !strings.Contains(live, "registration:3") {
					t.Errorf("a region of three pieces holds %s", live)
				}
				f.ok(errors.Join(err, f.Free(driver.Pinned, addr, size)))
				break
			}
			if cu.ResultOf(err) != result || errors.Is(err, driver.ErrOutOfMemory) != (result == cu.ERROR_OUT_OF_MEMORY) {
				t.Fatalf("failing call %d with %v gave %v", nth, result, err)
			}
			if live, held, mapped := lib.Live(), f.pinned.held.Load(), pinnableMappings(t); live != before || held != 0 || mapped != 0 {
				t.Fatalf("failing call %d left %s, %d bytes held and %d mappings", nth, live, held, mapped)
			}
		}
	}
}

// pinnableMappings counts the mappings that are hidden from forks and ask for huge pages.
func pinnableMappings(t *testing.T) (count int) {
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(smaps)) {
		if strings.HasPrefix(line, "VmFlags:") && strings.Contains(line, " dc") && strings.Contains(line, " hg") {
			count++
		}
	}
	return count
}

func TestFailedFreeCanBeRepeated(t *testing.T) {
	f, lib := openStandIn(t, standin.Config{})
	addr := f.alloc(driver.Pinned, 3*testPiece)
	lib.Fail("cuMemHostUnregister", 2, int(cu.ERROR_UNKNOWN))
	wantMessage(t, f.Free(driver.Pinned, addr, 3*testPiece), "cuMemHostUnregister")
}

func TestRefusedRegistrationFallsBack(t *testing.T) {
	for reason, cfg := range map[string]standin.Config{
		"NOT_SUPPORTED":        {RegisterResult: 801},
		"OPERATING_SYSTEM":     {RegisterResult: 304},
		"another address":      {AliasRegistered: true},
		"no cuMemHostRegister": {Missing: "cuMemHostRegister"},
	} {
		for _, askFirst := range []bool{false, true} {
			f, lib := openStandIn(t, cfg)
			if askFirst {
				wantMessage(t, f.Supports(driver.FeatureHugePinning), reason)
			}
			for range 2 {
				if kind, err := f.KindOf(f.alloc(driver.Pinned, 2*testPiece)); kind != driver.Pinned || err != nil {
					t.Errorf("%s: the memory is %v, %v", reason, kind, err)
				}
			}
			wantMessage(t, f.Supports(driver.FeatureHugePinning), reason)
			if live, tries := lib.Live(), lib.Calls("cuMemHostRegister"); strings.Contains(live, "registration") || tries > 1 {
				t.Errorf("%s: %d tries left %s", reason, tries, live)
			}
		}
	}
}

func TestPinningWastesLittle(t *testing.T) {
	f, _ := openStandIn(t, standin.Config{})
	for size := 1; size < 64*bytesize.MiB; size *= 2 {
		before, most := f.pinned.held.Load(), os.Getpagesize()
		f.alloc(driver.Pinned, size+1)
		if size >= 2*bytesize.MiB {
			most = 2 * bytesize.MiB
		}
		if waste := int(f.pinned.held.Load()-before) - (size + 1); waste < 0 || waste >= most {
			t.Errorf("pinning %d bytes wastes %d, want under %d", size+1, waste, most)
		}
	}
}

// Kernels and the CPU both use a Pinned address, so another library's registration counts only if they agree on it.
func TestKindOfMemoryThatOthersRegistered(t *testing.T) {
	check := func(t *testing.T, f fixture, wantAtHost, wantAtDevice driver.Kind) {
		size := os.Getpagesize()
		w, err := f.RegisterWords(f.alloc(driver.Host, size), size)
		f.ok(errors.Join(err, w.Refusal))
		f.later(func() error { return f.UnregisterWords(w) })
		atHost, hostErr := f.KindOf(w.Host + 9)
		atDevice, deviceErr := f.KindOf(w.Device + 9)
		f.ok(errors.Join(hostErr, deviceErr))
		if atHost != wantAtHost || atDevice != wantAtDevice {
			t.Errorf("%+v is %v and %v, want %v and %v", w, atHost, atDevice, wantAtHost, wantAtDevice)
		}
	}
	onBoth(t, func(t *testing.T, f fixture) { check(t, f, driver.Pinned, driver.Pinned) })
	aliased, _ := openStandIn(t, standin.Config{AliasRegistered: true})
	check(t, aliased, driver.Host, driver.GPU)
}
