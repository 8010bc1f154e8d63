package gpumem_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

var everyKind = []gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed}

var scribbles atomic.Int64

// streamPair adds a second stream to the rig.
type streamPair struct {
	testdev.Rig
	aside *gpumem.Stream // looks at memory while S is stalled
}

func newPair(t *testing.T) streamPair { return pairOn(t, testdev.Open(t)) }

func pairOn(tb testing.TB, dev *gpumem.Device) streamPair {
	return streamPair{testdev.RigOn(tb, dev), testdev.NewStream(tb, dev)}
}

// noDevice is for tests that only check errors and values.
func noDevice(tb testing.TB) streamPair { return streamPair{Rig: testdev.Rig{TB: tb}} }

// onAside is r with the second stream as its only one.
func (r streamPair) onAside() streamPair { return streamPair{Rig: r.On(r.aside)} }

// run is a subtest on the same device and stream.
func (r streamPair) run(name string, test func(r streamPair)) {
	r.TB.(*testing.T).Run(name, func(t *testing.T) { test(streamPair{r.For(t), r.aside}) })
}

// eachAllocator runs a test on every kind with every strategy that it has.
func (r streamPair) eachAllocator(test func(r streamPair, a *gpumem.Allocator)) {
	configs := []gpumem.AllocatorConfig{{Strategy: gpumem.DriverPool}, {Name: "gpu-chunks", ChunkSize: 2 << 20}}
	for _, kind := range everyKind {
		configs = append(configs, gpumem.AllocatorConfig{Kind: kind}, gpumem.AllocatorConfig{Kind: kind, Strategy: gpumem.Direct})
	}
	for _, config := range configs {
		a := r.NewAllocator(config)
		r.run(a.Stats().Name, func(r streamPair) { test(r, a) })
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

// refused wants an error that has every cause: a string that it mentions, or an error that it wraps.
func (r streamPair) refused(err error, causes ...any) {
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
func (r streamPair) equal(what string, got, want any) {
	r.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// settle gives work that has wrongly been let through the time to run.
func (streamPair) settle() { time.Sleep(5 * time.Millisecond) }

// scribble writes bytes that differ from call to call, and returns them.
func (r streamPair) scribble(b gpumem.Buffer) []byte {
	r.Helper()
	data := make([]byte, b.Len())
	_, _ = rand.NewChaCha8([32]byte{0: byte(scribbles.Add(1))}).Read(data)
	r.Write(b, data)
	return data
}

// inOrder checks that op, queued behind a stalled stream, leaves dst as it is until the stream moves.
func (r streamPair) inOrder(dst gpumem.Buffer, op func()) (before []byte) {
	r.Helper()
	op() // CUDA may wait for every stream when it first loads a kernel of its own.
	before = r.scribble(dst)
	r.Sync(r.S)
	unchanged := func() {
		r.Helper()
		if dst.Kind() == gpumem.GPU {
			r.On(r.aside).Holds(dst, before)
		} else if !bytes.Equal(need(dst.Bytes())(r), before) {
			r.Errorf("%v was written ahead of its stream", dst)
		}
	}
	unchanged()
	resume := r.Stall(r.S)
	defer resume()
	op()
	r.settle()
	if unchanged(); r.Failed() {
		r.FailNow()
	}
	return before
}
