package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/transfer"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

var (
	defaults = transfer.Defaults()
	// streamShare is the most staging memory that one stream holds.
	streamShare = defaults.StreamSlots * defaults.SlotSize
	kinds       = []gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed}
)

var raceDetector bool

// rig is a stream to test on, with a context that turns a hang into a failure.
type rig struct {
	*testing.T
	ctx context.Context
	dev *gpumem.Device
	s   *gpumem.Stream
}

func newRig(t *testing.T) rig { return rigOn(t, testdev.Open(t)) }

func rigOn(t *testing.T, dev *gpumem.Device) rig {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	t.Cleanup(cancel)
	return rig{t, ctx, dev, testdev.NewStream(t, dev)}
}

func (r rig) onNewStream() rig {
	r.s = testdev.NewStream(r, r.dev)
	return r
}

// briefly is r with a context that ends while a call is blocked.
func (r rig) briefly() rig {
	ctx, cancel := context.WithTimeout(r.ctx, 150*time.Millisecond)
	r.Cleanup(cancel)
	r.ctx = ctx
	return r
}

func (r rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r rig) fails(err, want error) {
	r.Helper()
	if !errors.Is(err, want) {
		r.Fatalf("got %v, want %v", err, want)
	}
}

func (r rig) alloc(kind gpumem.Kind, size int) gpumem.Buffer {
	r.Helper()
	b, err := r.dev.Allocator(kind).Alloc(r.s, size)
	r.ok(err)
	r.Cleanup(func() { _ = b.Free() }) // The test may have freed it.
	return b
}

func (r rig) pinnedSlice(size int) []byte {
	data, err := r.alloc(gpumem.Pinned, size).Bytes()
	r.ok(err)
	return data
}

func (r rig) slice(b gpumem.Buffer, offset, size int) gpumem.Buffer {
	r.Helper()
	view, err := b.Slice(offset, size)
	r.ok(err)
	return view
}

func inner(b gpumem.Buffer) core.Buffer { return core.Handle(b).Buffer() }

func (r rig) upload(b gpumem.Buffer, data []byte) error {
	return ops.Upload(r.ctx, inner(b), (*core.Stream)(r.s), data)
}

func (r rig) download(data []byte, b gpumem.Buffer) error {
	return ops.Download(r.ctx, inner(b), (*core.Stream)(r.s), data)
}

func (r rig) load(progress func(int), loads ...ops.LoadItem) error {
	return ops.Load(r.ctx, (*core.Stream)(r.s), func(yield func(ops.LoadItem, error) bool) {
		for _, l := range loads {
			if !yield(l, nil) {
				return
			}
		}
	}, progress)
}

func (r rig) holds(b gpumem.Buffer, want []byte) {
	r.Helper()
	got := make([]byte, b.Len())
	r.ok(r.download(got, b))
	if !bytes.Equal(got, want) {
		r.Fatalf("%v holds the wrong bytes", b)
	}
}

type readerFunc func(p []byte, offset int64) (int, error)

func (f readerFunc) ReadAt(p []byte, offset int64) (int, error) { return f(p, offset) }
