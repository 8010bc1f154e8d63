package gpumemtest_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
)

func TestLeaksNameTheirSites(t *testing.T) {
	var small, large string
	f := fakeTest(func(tb testing.TB) {
		r := newChecked(tb)
		r.alloc(4096)
		for range 3 {
			small = at(r.a.Alloc(256))(here())
		}
		large = at(r.Dev.Allocator(gpumem.Pinned).Alloc(nil, 1<<20))(here())
	})
	f.wantErrors(t, []string{gpumem.ErrLeak.Error()},
		[]string{"1 buffer of 1.0 MiB", `"pinned"`, t.Name(), large},
		[]string{"3 buffers of 768 B", t.Name(), small})
	t.Log(strings.Join(f.errors, "\n"))
}

// at lets an allocation share a line with here.
func at(gpumem.Buffer, error) func(string) string { return func(line string) string { return line } }

func TestLeakIsReportedThoughItsErrorIsDropped(t *testing.T) {
	var line string
	f := fakeTest(func(tb testing.TB) {
		r := newChecked(tb)
		defer r.Dev.Close()
		pool := r.NewAllocator(gpumem.AllocatorConfig{Name: "kv"})
		defer pool.Close()
		line = at(pool.Alloc(r.a, 1))(here())
	})
	f.wantErrors(t, []string{"leak", `"kv"`, line})
}

func TestHoldThatIsNeverReleased(t *testing.T) {
	var dev *gpumem.Device
	var release func()
	f := fakeTest(func(tb testing.TB) {
		r := newChecked(tb)
		dev = r.Dev
		release, _ = r.alloc(size).Hold()
	})
	f.wantErrors(t, []string{"hold"}, []string{"1 buffer", t.Name()})
	release()
	if err := dev.Close(); err != nil {
		t.Error(err)
	}
}

func TestWhatIsNoLeak(t *testing.T) {
	r := newChecked(t)
	grown := r.Own(r.alloc(size).Resize(r.a, 1<<20))
	r.Own(grown.Retain())
	r.capture(r.a, func() error { return r.alloc(size).Fill(r.a, 0) })

	small := r.NewAllocator(gpumem.AllocatorConfig{Limit: 2 << 20})
	r.Own(small.Alloc(r.a, size))
	if _, err := small.Alloc(r.a, 4<<20); !errors.Is(err, gpumem.ErrOutOfMemory) {
		t.Errorf("got %v, want ErrOutOfMemory", err)
	}
}

func TestManyLeaksAreCutShort(t *testing.T) {
	f := fakeTest(func(tb testing.TB) {
		r := newChecked(tb)
		atEachDepth(25, func() { _, _ = r.a.Alloc(1) })
	})
	f.wantErrors(t, append(make([][]string, 21), []string{"20 of 25 call sites"})...)
}

func TestOpenFailsOnADeviceThatIsMissing(t *testing.T) {
	t.Setenv("GPUMEM_DEVICE", "abacus")
	fakeTest(func(tb testing.TB) { gpumemtest.Open(tb) }).wantErrors(t, []string{"abacus"})
}

func TestOnlyAGPUSaysThatChecksAreOff(t *testing.T) {
	var backend string
	f := fakeTest(func(tb testing.TB) { backend = gpumemtest.Open(tb).Info().Backend })
	f.wantErrors(t)
	if said := strings.Contains(strings.Join(f.logs, ""), "race detection and poisoning are off"); said != (backend == "cuda") {
		t.Errorf("on %s it logs %q", backend, f.logs)
	}
}
