package measure

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// Copies are the times to copy a Go slice and wait. The driver's are for the same slice, buffer and stream.
type Copies struct {
	Upload, Download Times
	// PinnedUpload is from a pinned buffer instead, so its Driver is the link's limit. It is measured on request.
	PinnedUpload Times
}

// Copy measures one size, and checks that the bytes arrive.
func (t *Timer) Copy(ctx context.Context, size int, withPinned bool) (c Copies, err error) {
	x, err := t.stream.NewTensor(dtype.Uint8, size)
	if err != nil {
		return c, err
	}
	defer x.Free()
	addr, err := x.Ptr(t.stream)
	if err != nil {
		return c, err
	}
	src, dst := make([]byte, size), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src) // It cannot fail.
	var pinner runtime.Pinner                    // The driver is given their addresses as integers.
	defer pinner.Unpin()
	pinner.Pin(&src[0])
	pinner.Pin(&dst[0])

	upload := func() error { return t.andWait(ctx, gpumem.Upload(ctx, t.stream, x, src)) }
	download := func() error { return gpumem.Download(ctx, t.stream, dst, x) }
	if err := errors.Join(upload(), download()); err != nil {
		return c, err
	}
	if !bytes.Equal(src, dst) {
		return c, errors.New("an upload and a download gave back other bytes")
	}
	count, stream := repeatsFor(size), t.stream.Handle()
	c.Upload, err = t.compare(ctx, meanOf(count, upload),
		meanOf(count, func() error { return t.plain.Upload(stream, addr, addrOf(src), size) }))
	if err != nil {
		return c, err
	}
	c.Download, err = t.compare(ctx, meanOf(count, download),
		meanOf(count, func() error { return t.plain.Download(stream, addrOf(dst), addr, size) }))
	if err == nil && withPinned {
		c.PinnedUpload, err = t.pinnedUpload(ctx, x.Buffer(), addr)
	}
	return c, err
}

func (t *Timer) pinnedUpload(ctx context.Context, dst gpumem.Buffer, dstAddr uintptr) (_ Times, err error) {
	pool, err := t.dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", Kind: gpumem.Pinned})
	if err != nil {
		return Times{}, err
	}
	defer func() { err = errors.Join(err, pool.Close()) }()
	src, err := pool.Alloc(t.stream, dst.Len())
	if err != nil {
		return Times{}, err
	}
	defer src.Free()
	srcAddr, err := src.Ptr(t.stream)
	if err != nil {
		return Times{}, err
	}
	count := repeatsFor(dst.Len())
	return t.compare(ctx, meanOf(count, func() error { return t.andWait(ctx, dst.CopyFrom(t.stream, src)) }),
		meanOf(count, func() error { return t.plain.Upload(t.stream.Handle(), dstAddr, srcAddr, dst.Len()) }))
}

func (t *Timer) andWait(ctx context.Context, queued error) error {
	if queued != nil {
		return queued
	}
	return t.stream.Sync(ctx)
}

// repeatsFor makes a sample last a millisecond or so.
func repeatsFor(size int) int { return min(max(1, 16*bytesize.MiB/size), 200) }

func addrOf(data []byte) uintptr { return uintptr(unsafe.Pointer(&data[0])) }
