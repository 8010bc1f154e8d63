package gpumemtest_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestStall(t *testing.T) {
	r := newChecked(t)
	resume := gpumemtest.Stall(t, r.a)
	e := r.record(r.a)
	r.OK(r.b.Sync(r.Ctx))
	time.Sleep(10 * time.Millisecond)
	if done, err := e.Done(); done || err != nil {
		t.Fatalf("behind the stall, Done gives %v, %v", done, err)
	}
	resume()
	resume()
	r.OK(e.Sync(r.Ctx))
}

func TestStallEndsBeforeAnyCleanup(t *testing.T) {
	r := newChecked(t)
	gpumemtest.Stall(t, r.a)
	t.Cleanup(func() { r.OK(r.Dev.Close()) })
}

func TestFailAllocFailsOnlyTheNth(t *testing.T) {
	r := newChecked(t)
	pool, x := r.NewAllocator(gpumem.AllocatorConfig{}), r.alloc(size)
	r.OK(r.alloc(size).Free())
	requests := []func() (gpumem.Buffer, error){
		func() (gpumem.Buffer, error) { return r.a.Alloc(size) },
		func() (gpumem.Buffer, error) { return r.Dev.Allocator(gpumem.Host).Alloc(nil, size) },
		func() (gpumem.Buffer, error) { return pool.AllocWait(r.Ctx, r.a, size) },
		func() (gpumem.Buffer, error) { _, err := x.Resize(r.a, x.Cap()+1); return gpumem.Buffer{}, err },
	}
	for n := 1; n <= len(requests)+1; n++ {
		stop := gpumemtest.FailAlloc(t, r.Dev, n)
		for i, request := range requests {
			b, err := request()
			r.OK(b.Free())
			if i+1 != n {
				r.OK(err)
			} else if !errors.Is(err, gpumem.ErrOutOfMemory) || !strings.Contains(err.Error(), "FailAlloc") {
				t.Errorf("request %d gives %v", n, err)
			}
		}
		if failed := stop(); failed != (n <= len(requests)) {
			t.Errorf("with n = %d, stop says %v", n, failed)
		}
	}
	r.alloc(size) // The last has been called off.
}

func TestFailAllocCountsGrowthInPlace(t *testing.T) {
	testdev.NeedLinux(t, "pools of pages")
	r := newChecked(t)
	x := r.Own(r.a.Alloc(size, gpumem.WithMaxSize(8<<20)))
	gpumemtest.FailAlloc(t, r.Dev, 1)
	if _, err := x.Resize(r.a, 4<<20); !errors.Is(err, gpumem.ErrOutOfMemory) {
		t.Errorf("got %v, want ErrOutOfMemory", err)
	}
}

func TestBadArguments(t *testing.T) {
	dev := gpumemtest.Open(t)
	fakeTest(func(tb testing.TB) { gpumemtest.FailAlloc(tb, dev, 0) }).wantErrors(t, []string{"the first is number 1"})
	fakeTest(func(tb testing.TB) { gpumemtest.FailAlloc(tb, nil, 1) }).wantErrors(t, []string{"device is nil"})
	fakeTest(func(tb testing.TB) { gpumemtest.Stall(tb, nil) }).wantErrors(t, []string{"stream is nil"})
}
