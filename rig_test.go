package gpumem_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// rigPatience is how long a test waits for what should take milliseconds.
const rigPatience = 5 * time.Second

var everyKind = []gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed}

var rigScribbles atomic.Int64

// rig is a device and a stream, with shorthands that fail the test on an error and free what they make.
type rig struct {
	*testing.T
	dev *gpumem.Device
	s   *gpumem.Stream
	// aside looks at memory while s is stalled.
	aside *gpumem.Stream
}

func newRig(t *testing.T) rig {
	dev := testdev.Open(t)
	return rig{t, dev, testdev.NewStream(t, dev), testdev.NewStream(t, dev)}
}

// run is a subtest on the same device and stream.
func (r rig) run(name string, test func(r rig)) {
	r.Run(name, func(t *testing.T) { test(rig{t, r.dev, r.s, r.aside}) })
}

// eachAllocator runs a test on every kind with every strategy that it has.
func (r rig) eachAllocator(test func(r rig, a *gpumem.Allocator)) {
	configs := []gpumem.AllocatorConfig{{Strategy: gpumem.DriverPool}, {Name: "gpu-chunks", ChunkSize: 2 << 20}}
	for _, kind := range everyKind {
		configs = append(configs, gpumem.AllocatorConfig{Kind: kind}, gpumem.AllocatorConfig{Kind: kind, Strategy: gpumem.Direct})
	}
	for _, config := range configs {
		a := r.allocator(config)
		r.run(a.Stats().Name, func(r rig) { test(r, a) })
	}
}

// need unwraps a result: need(s.Alloc(8))(t).
func need[T any](value T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		if err != nil {
			tb.Fatal(err)
		}
		return value
	}
}

func errorOf[T any](_ T, err error) error { return err }

func (r rig) ok(errs ...error) {
	r.Helper()
	if err := errors.Join(errs...); err != nil {
		r.Fatal(err)
	}
}

// refused wants an error that has every cause: a string that it mentions, or an error that it wraps.
func (r rig) refused(err error, causes ...any) {
	r.Helper()
	if err == nil || !strings.HasPrefix(err.Error(), "gpumem: ") {
		r.Errorf("got %v, want an error of gpumem's with %q", err, causes)
		return
	}
	for _, cause := range causes {
		target, isError := cause.(error)
		if isError && !errors.Is(err, target) || !isError && !strings.Contains(err.Error(), fmt.Sprint(cause)) {
			r.Errorf("the error %q lacks the cause %q", err, cause)
		}
	}
}

// equal compares printed forms, so that one call covers several values of any type.
func (r rig) equal(what string, got, want any) {
	r.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func (r rig) ctx() context.Context {
	ctx, cancel := context.WithTimeout(r.Context(), rigPatience)
	r.Cleanup(cancel)
	return ctx
}

func (r rig) sync() { r.Helper(); r.ok(r.s.Sync(r.ctx())) }

// stall holds a stream back, and lets it go with a failure if a call that should only queue work waits for it.
func (r rig) stall(s *gpumem.Stream) (resume func()) {
	release := testdev.Stall(r, s)
	watchdog := time.AfterFunc(rigPatience, func() { r.Error("a call waited for a stalled stream"); release() })
	resume = func() { watchdog.Stop(); release() }
	r.Cleanup(resume)
	return resume
}

// settle gives work that has wrongly been let through the time to run.
func (rig) settle() { time.Sleep(5 * time.Millisecond) }

func (r rig) allocator(config gpumem.AllocatorConfig) *gpumem.Allocator {
	r.Helper()
	a, err := r.dev.NewAllocator(config)
	r.ok(err)
	return a
}

// own frees b at the end of the test, unless the test has.
func (r rig) own(b gpumem.Buffer, err error) gpumem.Buffer {
	r.Helper()
	r.ok(err)
	r.Cleanup(func() { _ = b.Free() })
	return b
}

func (r rig) alloc(kind gpumem.Kind, size int) gpumem.Buffer {
	r.Helper()
	return r.own(r.dev.Allocator(kind).Alloc(r.s, size))
}

func (r rig) tensor(kind gpumem.Kind, elem dtype.Type, dims ...int) gpumem.Tensor {
	r.Helper()
	x, err := r.dev.Allocator(kind).NewTensor(r.s, elem, dims...)
	r.own(x.Buffer(), err)
	return x
}

func (r rig) ptr(of interface {
	Ptr(*gpumem.Stream) (uintptr, error)
}) uintptr {
	r.Helper()
	ptr, err := of.Ptr(r.s)
	r.ok(err)
	return ptr
}

func (r rig) write(b gpumem.Buffer, data []byte) {
	r.Helper()
	r.ok(errorOf(b.WriterAt(r.ctx(), r.s).WriteAt(data, 0)))
}

// scribble writes bytes that differ from call to call, and returns them.
func (r rig) scribble(b gpumem.Buffer) []byte {
	r.Helper()
	data := make([]byte, b.Len())
	_, _ = rand.NewChaCha8([32]byte{0: byte(rigScribbles.Add(1))}).Read(data)
	r.write(b, data)
	return data
}

// holds checks b's contents in the order of r.s.
func (r rig) holds(b gpumem.Buffer, want []byte) {
	r.Helper()
	got := make([]byte, b.Len())
	x, err := gpumem.AsTensor(b, dtype.Uint8, b.Len())
	r.ok(err, gpumem.Download(r.ctx(), r.s, got, x))
	if !bytes.Equal(got, want) {
		i := 0
		for i < min(len(got), len(want)) && got[i] == want[i] {
			i++
		}
		r.Errorf("%v differs from byte %d of %d: got %x, want %x", b, i, len(want), got[i:min(i+8, len(got))], want[i:min(i+8, len(want))])
	}
}

// inOrder checks that op, queued behind a stalled stream, leaves dst as it is until the stream moves.
func (r rig) inOrder(dst gpumem.Buffer, op func()) (before []byte) {
	r.Helper()
	op() // CUDA may wait for every stream when it first loads a kernel of its own.
	before = r.scribble(dst)
	r.sync()
	unchanged := func() {
		r.Helper()
		if dst.Kind() == gpumem.GPU {
			rig{T: r.T, s: r.aside}.holds(dst, before)
		} else if !bytes.Equal(need(dst.Bytes())(r), before) {
			r.Errorf("%v was written ahead of its stream", dst)
		}
	}
	unchanged()
	resume := r.stall(r.s)
	defer resume()
	op()
	r.settle()
	if unchanged(); r.Failed() {
		r.FailNow()
	}
	return before
}
