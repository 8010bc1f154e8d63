package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestLoadRuns(t *testing.T) {
	r, file := newCopier(t), testkit.Noise(8*mib, 1)
	for _, c := range []struct{ width, pitch, runs, mostReads int }{
		{1, 3, 100_000, 1}, {6, 6, 500_000, 3}, {1000, 3001, 2500, 25}, {2, 64 * kib, 100, 15}, {30_000, 30_001, 100, 12},
		{100_000, 170_001, 25, 28}, {mib + 1, 3 * mib, 3, 6}, {5, 2 * mib, 4, 4}, {7, 9, 1, 1},
	} {
		const offset = 11
		var want []byte
		for i := range c.runs {
			want = append(want, file[offset+i*c.pitch:][:c.width]...)
		}
		// The file ends with the last run.
		source := bytes.NewReader(file[:offset+(c.runs-1)*c.pitch+c.width])
		for _, kind := range kinds {
			var reads atomic.Int64
			b := r.Alloc(kind, len(want))
			r.OK(r.load(nil, ops.LoadItem{Dst: inner(b), Offset: offset, Width: c.width, Pitch: c.pitch,
				Src: readerFunc(func(p []byte, at int64) (int, error) {
					reads.Add(1)
					return source.ReadAt(p, at)
				})}))
			r.Holds(b, want)
			if n := int(reads.Load()); n > c.mostReads*max(1, mib/defaults.SlotSize) {
				t.Errorf("%+v took %d reads", c, n)
			}
			r.OK(b.Free())
		}
	}
}

func TestManyTinyLoadsAndTheirProgress(t *testing.T) {
	r := newCopier(t)
	const count, size = 10_000, 7
	want := testkit.Noise(count*size+3*mib, 1)
	b, file := r.Alloc(gpumem.GPU, len(want)), bytes.NewReader(want)
	loads := []ops.LoadItem{{Dst: inner(r.View(b, count*size, 3*mib)), Src: file, Offset: count * size}, {Dst: inner(r.View(b, 0, 0)), Src: file}}
	for i := range count {
		loads = append(loads, ops.LoadItem{Dst: inner(r.View(b, i*size, size)), Src: file, Offset: int64(i * size)})
	}
	total := 0 // The race detector watches it.
	r.OK(r.load(func(bytes int) { total += bytes }, loads...))
	r.Holds(b, want)
	if total != len(want) {
		t.Errorf("progress adds up to %d, not %d", total, len(want))
	}
}

func TestTheIteratorRunsAlongsideReads(t *testing.T) {
	r, stop := newCopier(t), errors.New("no more")
	reading, pulled := make(chan struct{}), make(chan struct{})
	meet := func(signal, await chan struct{}) {
		close(signal)
		select {
		case <-await:
		case <-r.Ctx.Done():
		}
	}
	load := ops.LoadItem{Dst: inner(r.Alloc(gpumem.GPU, 8)), Src: readerFunc(func(p []byte, _ int64) (int, error) {
		meet(reading, pulled)
		return len(p), nil
	})}
	r.Is(ops.Load(r.Ctx, (*core.Stream)(r.S), func(yield func(ops.LoadItem, error) bool) {
		yield(load, nil)
		meet(pulled, reading)
		if yield(ops.LoadItem{}, stop) {
			t.Error("more was asked for after an error")
		}
	}, nil), stop)
}

func TestBadSources(t *testing.T) {
	r, broken := newCopier(t), errors.New("the disk broke")
	file := bytes.NewReader(make([]byte, 1000))
	answer := func(n int, err error) io.ReaderAt {
		return readerFunc(func([]byte, int64) (int, error) { return n, err })
	}
	for _, c := range []struct {
		load ops.LoadItem
		is   error
		says string
	}{
		{ops.LoadItem{Src: file, Offset: 950}, io.ErrUnexpectedEOF, "offset 1000"},
		{ops.LoadItem{Src: file, Width: 10, Pitch: 200}, io.ErrUnexpectedEOF, "offset 1000"},
		{ops.LoadItem{Src: answer(3, broken), Offset: 5}, broken, "offset 8"},
		{ops.LoadItem{Src: answer(0, nil)}, io.ErrNoProgress, "offset 0"},
		{ops.LoadItem{Src: answer(-1, nil)}, nil, "reported -1 bytes"},
		{ops.LoadItem{Src: answer(101, nil)}, nil, "reported 101 bytes"},
		{ops.LoadItem{}, nil, "is nil"},
		{ops.LoadItem{Src: file, Offset: -1}, nil, "negative"},
		{ops.LoadItem{Src: file, Offset: math.MaxInt64 - 5}, nil, "greatest offset"},
		{ops.LoadItem{Src: file, Width: 10, Pitch: math.MaxInt / 2}, nil, "greatest offset"},
		{ops.LoadItem{Src: file, Width: 10, Pitch: 9}, nil, "whole runs"},
		{ops.LoadItem{Src: file, Width: 7, Pitch: 9}, nil, "whole runs"},
	} {
		for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Host} {
			c.load.Dst = inner(r.Alloc(kind, 100))
			if err := r.load(nil, c.load); err == nil || c.is != nil && !errors.Is(err, c.is) || !strings.Contains(err.Error(), c.says) {
				t.Errorf("got %v, want %v and %q", err, c.is, c.says)
			}
		}
	}
}

func TestAReaderThatTricklesAndEndsWithEOF(t *testing.T) {
	r, want := newCopier(t), testkit.Noise(100, 1)
	b := r.Alloc(gpumem.GPU, len(want))
	r.OK(b.UploadFrom(r.Ctx, r.S, readerFunc(func(p []byte, at int64) (int, error) {
		if p[0] = want[at]; int(at) == len(want)-1 {
			return 1, io.EOF
		}
		return 1, nil
	}), 0))
	r.Holds(b, want)
}

func TestACancelledLoadIsDoneWithItsReader(t *testing.T) {
	r := newCopier(t)
	b := r.Alloc(gpumem.GPU, 100*mib)
	ctx, cancel := context.WithCancel(r.Ctx)
	var reading sync.RWMutex
	var reads atomic.Int64
	r.Is(b.UploadFrom(ctx, r.S, readerFunc(func(p []byte, _ int64) (int, error) {
		reading.RLock()
		defer reading.RUnlock()
		reads.Add(1)
		cancel()
		time.Sleep(20 * time.Millisecond)
		return len(p), nil
	}), 0), context.Canceled)
	if !reading.TryLock() || int(reads.Load()) > defaults.Workers {
		t.Errorf("a read is still running, or %d are too many", reads.Load())
	}
	r.OK(b.Free())
	if inUse := r.Dev.Stats().Kinds[gpumem.GPU].InUse; inUse != 0 {
		t.Errorf("%d bytes are still pinned by the load", inUse)
	}
}
