package cabi_test

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// engineSource calls the functions by the prototypes that their documentation gives, on threads that Go did not start.
const engineSource = `
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
typedef struct {
	void *context;
	void *(*alloc)(void *, size_t, size_t, void *);
	int (*free)(void *, void *);
	int (*record_stream)(void *, void *, void *);
	size_t (*last_error)(void *, char *, size_t);
} Functions;
typedef struct { Functions *f; void *stream; int id, failed_line; pthread_t thread; } Worker;
#define CHECK(condition) if (!(condition)) return w->failed_line = __LINE__, NULL

static void *work(void *argument) {
	Worker *w = argument;
	Functions *f = w->f;
	char text[200], mine[40];
	for (int round = 0; round < 200; round++) {
		size_t size = 1 + round * 997 % 70000;
		unsigned char *ptr = f->alloc(f->context, size, 1024, w->stream);
		CHECK(ptr && (uintptr_t)ptr % 1024 == 0);
		memset(ptr, w->id, size);
		CHECK(f->record_stream(f->context, ptr + size - 1, NULL) == 0);
		CHECK(f->free(f->context, (void *)(uintptr_t)w->id) == -1);
		snprintf(mine, sizeof mine, "free %#x:", w->id);
		CHECK(f->last_error(f->context, text, sizeof text) == strlen(text) && strstr(text, mine));
		CHECK(ptr[0] == w->id && ptr[size - 1] == w->id);
		CHECK(f->free(f->context, ptr) == 0);
	}
	return NULL;
}

__attribute__((visibility("default"))) int run(Functions *f, void *stream) {
	Worker workers[4];
	int failed_line = 0;
	for (int i = 0; i < 4; i++) {
		workers[i] = (Worker){.f = f, .stream = stream, .id = i + 1};
		pthread_create(&workers[i].thread, NULL, work, &workers[i]);
	}
	for (int i = 0; i < 4; i++) pthread_join(workers[i].thread, NULL), failed_line = failed_line ?: workers[i].failed_line;
	return failed_line;
}
`

type rig struct {
	testdev.Rig
	from *gpumem.Allocator
	c    *cabi.Allocator
	f    cabi.Functions
}

func newRig(t *testing.T, config gpumem.AllocatorConfig) rig {
	r := rig{Rig: testdev.NewRig(t)}
	r.from = r.NewAllocator(config)
	r.c = must.Get(cabi.New(r.from))
	r.f = must.Get(r.c.Functions())
	t.Cleanup(func() { _ = r.c.Close() })
	return r
}

func (r rig) call(function uintptr, args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(function, append([]uintptr{r.f.Context}, args...)...)
	return result
}

// lastError returns what C reads into a buffer of that capacity, and the length that it is told.
func (r rig) lastError(capacity int) (string, int) {
	frame := ffi.NewFrame()
	defer frame.Release()
	text := ffi.Put(frame, [512]byte([]byte(strings.Repeat("?", 512))))
	length := r.call(r.f.LastError, ffi.Addr(frame, text), uintptr(capacity))
	return strings.TrimRight(string(text[:]), "?"), int(length)
}

func TestCThreadsAllocateAndEachGetsItsOwnErrors(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{Kind: gpumem.Pinned})
	run := must.Get(ffi.Load(standin.Build(t, fstest.MapFS{"engine.c": {Data: []byte(engineSource)}}))).Symbol("run")
	frame := ffi.NewFrame()
	defer frame.Release()
	functions := ffi.Put(frame, [...]uintptr{r.f.Context, r.f.Alloc, r.f.Free, r.f.RecordStream, r.f.LastError})
	if line := int32(frame.Call(run, ffi.Addr(frame, functions), r.S.Handle())); line != 0 {
		t.Fatalf("the engine failed at %s", strings.Split(engineSource, "\n")[line-1])
	}
	r.Is(r.c.Err(), cabi.ErrUnknownAddress)
	if stats := r.from.Stats(); stats.InUse != 0 || stats.Allocs < 800 {
		t.Errorf("the allocator has %v", stats)
	}
	r.OK(r.c.Close())
}

func TestAnEnginesResultBecomesABuffer(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	ptr := r.call(r.f.Alloc, 8, 0, r.S.Handle())
	r.Write(must.Get(r.c.Buffer(ptr)), []byte("a result"))
	kept := r.Own(must.Get(r.c.Buffer(ptr + 2)).Retain())
	r.OK(r.c.Free(ptr))
	r.OK(must.Get(r.c.Buffer(r.call(r.f.Alloc, 8, 0, r.S.Handle()))).Fill(r.S, 0))
	r.Holds(kept, []byte("result"))
	_, err := r.c.Buffer(ptr)
	r.Fails(err, cabi.ErrUnknownAddress, fmt.Sprintf("%#x", ptr))
}

func TestFailuresReachBothLanguages(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r := newRig(t, gpumem.AllocatorConfig{Name: "engine", Limit: 2 << 20})
	if text, length := r.lastError(10); r.call(r.f.Alloc, 0, 0, 0) != 0 || r.call(r.f.Free, 0) != 0 || text != "\x00" || length != 0 || r.c.Err() != nil {
		t.Errorf("with no failure, the error is %q, %d and %v", text, length, r.c.Err())
	}
	for _, size := range []uintptr{math.MaxUint, 4 << 20} {
		if ptr := r.call(r.f.Alloc, size, 0, 0); ptr != 0 {
			t.Errorf("%d bytes gave %#x", size, ptr)
		}
	}
	if oom, ok := errors.AsType[*gpumem.OutOfMemoryError](r.c.Err()); !ok || oom.Allocator != "engine" || oom.Bound != gpumem.BoundLimit {
		t.Fatalf("got %v", r.c.Err())
	}
	whole := r.c.Err().Error()
	for capacity, want := range map[int]string{0: "", 1: "\x00", 6: "cabi:\x00", 512: whole + "\x00"} {
		if text, length := r.lastError(capacity); text != want || length != len(whole) {
			t.Errorf("a capacity of %d gives %q and %d", capacity, text, length)
		}
	}
	if length := r.call(r.f.LastError, 0, math.MaxUint); int(length) != len(whole) {
		t.Errorf("a NULL text gives %d", length)
	}
}

func TestCallsAfterCloseFail(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	ptr := r.call(r.f.Alloc, 1000, 0, 0)
	r.Fails(r.c.Close(), gpumem.ErrLeak, "1 block")
	_, err := r.c.Alloc(0, 1, 0)
	r.Is(err, gpumem.ErrClosed)
	r.OK(r.c.Close(), r.from.Close())
	for _, r.f.Context = range []uintptr{r.f.Context, 0, uintptr(unsafe.Pointer(t))} {
		text, _ := r.lastError(100)
		if r.call(r.f.Alloc, 1, 0, 0) != 0 || int32(r.call(r.f.Free, ptr)) != -1 || !strings.Contains(text, "context") {
			t.Errorf("the context %#x gives %q", r.f.Context, text)
		}
	}
	_, err = cabi.New(r.from)
	r.Fails(err, nil, "not open")
}

func TestTheDeviceMayCloseFirst(t *testing.T) {
	dev := must.Get(gpumem.Open(""))
	c := must.Get(cabi.New(dev.Allocator(gpumem.GPU)))
	ptr := must.Get(c.Alloc(0, 1000, 0))
	must.Fail(t, dev.Close(), gpumem.ErrLeak)
	_, err := c.Alloc(0, 1000, 0)
	must.Fail(t, err, gpumem.ErrClosed)
	must.Fail(t, c.Free(ptr), gpumem.ErrClosed)
	must.Pass(t, c.Close())
}
