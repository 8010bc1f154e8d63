package ffi_test

import (
	"errors"
	"runtime"
	"testing"
	"testing/fstest"

	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

const source = `
#include <string.h>
#pragma GCC visibility push(default)
long measure(const char *text, long *length) { return -(*length = strlen(text)); }
long digits(long a, long b, long c, long d, long e, long f, long g, long h, long i) {
	long all[] = {a, b, c, d, e, f, g, h, i}, number = 0;
	for (int n = 0; n < 9; n++) number = number * 10 + all[n];
	return number;
}
`

func load(t *testing.T) ffi.Library {
	lib, err := ffi.Load(standin.Build(t, fstest.MapFS{"test.c": {Data: []byte(source)}}))
	if err != nil {
		t.Fatal(err)
	}
	return lib
}

func measure(fn uintptr, text string) (out, result int) {
	frame := ffi.NewFrame()
	defer frame.Release()
	length := ffi.New[int](frame)
	result = int(frame.Call(fn, ffi.Addr(frame, frame.CString(text)), ffi.Addr(frame, length)))
	return *length, result
}

//go:noinline
func atDepth(depth int, fn func()) {
	if depth == 0 {
		fn()
		return
	}
	atDepth(depth-1, fn)
}

// At some depths the stack grows, and moves, in the middle of the call.
func TestResultsArriveAtEveryStackDepth(t *testing.T) {
	fn := load(t).Symbol("measure")
	for depth := range 2000 {
		text, done := "a longer text, then shorter"[:depth%27], make(chan struct{})
		go atDepth(depth, func() {
			defer close(done)
			if out, result := measure(fn, text); out != len(text) || result != -len(text) {
				t.Errorf("at depth %d, %q measures %d and %d", depth, text, out, result)
			}
		})
		<-done
	}
}

func TestArgumentsBeyondTheRegisters(t *testing.T) {
	frame := ffi.NewFrame()
	defer frame.Release()
	if got := frame.Call(load(t).Symbol("digits"), 1, 2, 3, 4, 5, 6, 7, 8, 9); got != 123456789 {
		t.Errorf("got %d", got)
	}
}

func TestCallsMakeNoGarbage(t *testing.T) {
	fn := load(t).Symbol("measure")
	if n := testing.AllocsPerRun(100, func() { measure(fn, "text") }); n > 0 && !standin.Race() {
		t.Errorf("a call made %v allocations", n)
	}
}

func TestPointerOutsideTheFramePanics(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("a local's address was accepted")
		}
	}()
	var local int
	ffi.Addr(ffi.NewFrame(), &local)
}

func TestMissingLibraryAndSymbol(t *testing.T) {
	want := ffi.ErrNotFound
	if runtime.GOOS != "linux" {
		want = errors.ErrUnsupported
	}
	if _, err := ffi.Load("libgpumem-absent.so.1"); !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
	if addr := load(t).Symbol("absent"); addr != 0 {
		t.Errorf("an absent symbol is at %#x", addr)
	}
}
