package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/transfer"
)

// storage is a file that holds the loader to its style.
type storage struct {
	transfer.File
	data            []byte
	requests, bytes atomic.Int64
	before          func(ctx context.Context, p []byte, offset int64) error
}

type readFunc func(p []byte) (int, error)

func (f readFunc) Read(p []byte) (int, error) { return f(p) }

func newStorage(data []byte, style transfer.Style) *storage {
	s := &storage{data: data, before: func(context.Context, []byte, int64) error { return nil }}
	s.Style, s.Open = style, s.open
	return s
}

func (s *storage) open(ctx context.Context, offset, size int64) (io.ReadCloser, error) {
	if s.requests.Add(1); size > max(s.Request, int64(defaults.SlotSize)) {
		return nil, fmt.Errorf("a request of %d bytes is too long", size)
	}
	body, align := io.NewSectionReader(bytes.NewReader(s.data), offset, size), int64(max(s.Align, 1))
	return io.NopCloser(readFunc(func(p []byte) (int, error) {
		if (offset|int64(len(p))|int64(uintptr(unsafe.Pointer(&p[0]))))%align != 0 {
			return 0, errors.New("the read is not aligned")
		}
		if err := s.before(ctx, p, offset); err != nil {
			return 0, err
		}
		n, err := body.Read(p)
		offset += int64(n)
		s.bytes.Add(int64(n))
		return n, err
	})), nil
}

var styles = []transfer.Style{
	{Align: 4096, Gap: 16 * kib, Depth: 24}, {Request: 5 * mib, Gap: 256 * kib, Depth: 64},
	{Request: math.MaxInt64, Gap: math.MaxInt64, Depth: 1}, {Depth: 3},
}

func TestFilesOfEveryStyleGiveTheRightBytes(t *testing.T) {
	r, data := newCopier(t), testkit.Noise(12*mib+77, 1)
	for seed := range 4 * len(styles) {
		random, file := rand.New(rand.NewPCG(uint64(seed), 0)), newStorage(data, styles[seed%len(styles)])
		size := func(bits int) int { return 1 + random.IntN(1<<random.IntN(bits+1)) }
		var loads []ops.LoadItem
		var want []byte
		b := r.Alloc(kinds[seed/len(styles)/3], len(data))
		for offset := size(10); offset < len(data); {
			width, runs := min(size(22), len(data)-offset), 1
			pitch := width + size(19) - 1
			if random.IntN(2) == 0 {
				runs = min(size(10), 1+min(len(data)-offset-width, 3*mib)/pitch)
			}
			loads = append(loads, ops.LoadItem{Dst: inner(r.View(b, len(want), width*runs)), File: &file.File, Offset: int64(offset), Width: width, Pitch: pitch})
			for i := range runs {
				want = append(want, data[offset+i*pitch:][:width]...)
			}
			offset += (runs-1)*pitch + width + random.IntN(2)*size(20)
		}
		total := 0
		r.OK(r.load(func(bytes int) { total += bytes }, loads...))
		r.Holds(r.View(b, 0, len(want)), want)
		if total != len(want) {
			t.Errorf("with the seed %d, progress adds up to %d of %d", seed, total, len(want))
		}
		r.OK(b.Free())
	}
}

func TestNeighboursShareARequest(t *testing.T) {
	const count, size = 3000, 1001
	r, data := newCopier(t), testkit.Noise(count*size, 1)
	for _, style := range styles {
		b, file := r.Alloc(gpumem.GPU, len(data)), newStorage(data, style)
		var loads []ops.LoadItem
		for i := range count {
			loads = append(loads, ops.LoadItem{Dst: inner(r.View(b, i*size, size)), File: &file.File, Offset: int64(i * size)})
		}
		r.OK(r.load(nil, loads...))
		r.Holds(b, data)
		if file.requests.Load() > 2 || file.bytes.Load() > count*size+4096 {
			t.Errorf("%+v took %d requests for %d bytes", style, file.requests.Load(), file.bytes.Load())
		}
	}
}

func TestAFileIsReadAsDeeplyAsItAsks(t *testing.T) {
	const depth = 30 // more than there are workers for readers, or slots for them
	r, data := newCopier(t), testkit.Noise(depth*defaults.SlotSize, 1)
	b, file := r.Alloc(gpumem.GPU, len(data)), newStorage(data, transfer.Style{Depth: depth})
	var reading sync.WaitGroup
	reading.Add(depth)
	all := make(chan struct{})
	go func() { reading.Wait(); close(all) }()
	file.before = func(ctx context.Context, _ []byte, _ int64) error {
		reading.Done()
		select {
		case <-all:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	r.OK(r.load(nil, ops.LoadItem{Dst: inner(b), File: &file.File}))
	r.Holds(b, data)
}

func TestStagingThatRefusesDirectReadsIsBypassed(t *testing.T) {
	r, data := newCopier(t), testkit.Noise(5*mib, 1)
	b, file := r.Alloc(gpumem.GPU, len(data)), newStorage(data, styles[0])
	var refused atomic.Bool
	file.before = func(context.Context, []byte, int64) error {
		if !file.RefusedStaging() && !refused.Swap(true) {
			return fmt.Errorf("pread: %w", syscall.EFAULT)
		}
		return nil
	}
	file.Depth = 1
	r.OK(r.load(nil, ops.LoadItem{Dst: inner(b), File: &file.File}))
	r.Holds(b, data)
	if !file.RefusedStaging() {
		t.Error("the extra copy is not reported")
	}
}

func TestAFailedRequestEndsTheOthersAndReleasesAll(t *testing.T) {
	r, broken := newCopier(t), errors.New("the disk broke")
	b, file := r.Alloc(gpumem.GPU, 20*mib), newStorage(make([]byte, 20*mib), transfer.Style{Depth: 4})
	file.before = func(ctx context.Context, _ []byte, offset int64) error {
		if offset != 4*mib {
			<-ctx.Done()
		}
		return broken
	}
	r.Is(r.load(nil, ops.LoadItem{Dst: inner(b), File: &file.File}), broken)
	r.OK(b.Free())
	if inUse := r.Dev.Stats().Kinds[gpumem.GPU].InUse; inUse != 0 || file.requests.Load() > 4 {
		t.Errorf("%d bytes are still held, after %d requests", inUse, file.requests.Load())
	}
}
