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
func (r *Rig) Copy(ctx context.Context, size int, withPinned bool) (c Copies, err error) {
	x, err := r.stream.NewTensor(dtype.Uint8, size)
	if err != nil {
		return c, err
	}
	defer x.Free()
	addr, err := x.Ptr(r.stream)
	if err != nil {
		return c, err
	}
	src, dst := make([]byte, size), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src) // It cannot fail.
	var pinner runtime.Pinner                    // The driver is given their addresses as integers.
	defer pinner.Unpin()
	pinner.Pin(&src[0])
	pinner.Pin(&dst[0])

	upload := func() error { return r.andWait(ctx, gpumem.Upload(ctx, r.stream, x, src)) }
	download := func() error { return gpumem.Download(ctx, r.stream, dst, x) }
	if err := errors.Join(upload(), download()); err != nil {
		return c, err
	}
	if !bytes.Equal(src, dst) {
		return c, errors.New("an upload and a download gave back other bytes")
	}
	count, stream := repeatsFor(size), r.stream.Handle()
	c.Upload, err = r.compare(ctx, meanOf(count, upload),
		meanOf(count, func() error { return r.plain.Upload(stream, addr, addrOf(src), size) }))
	if err != nil {
		return c, err
	}
	c.Download, err = r.compare(ctx, meanOf(count, download),
		meanOf(count, func() error { return r.plain.Download(stream, addrOf(dst), addr, size) }))
	if err == nil && withPinned {
		c.PinnedUpload, err = r.pinnedUpload(ctx, x.Buffer(), addr)
	}
	return c, err
}

func (r *Rig) pinnedUpload(ctx context.Context, dst gpumem.Buffer, dstAddr uintptr) (_ Times, err error) {
	pool, err := r.dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", Kind: gpumem.Pinned})
	if err != nil {
		return Times{}, err
	}
	defer func() { err = errors.Join(err, pool.Close()) }()
	src, err := pool.Alloc(r.stream, dst.Len())
	if err != nil {
		return Times{}, err
	}
	defer src.Free()
	srcAddr, err := src.Ptr(r.stream)
	if err != nil {
		return Times{}, err
	}
	count := repeatsFor(dst.Len())
	return r.compare(ctx, meanOf(count, func() error { return r.andWait(ctx, dst.CopyFrom(r.stream, src)) }),
		meanOf(count, func() error { return r.plain.Upload(r.stream.Handle(), dstAddr, srcAddr, dst.Len()) }))
}

func (r *Rig) andWait(ctx context.Context, queued error) error {
	if queued != nil {
		return queued
	}
	return r.stream.Sync(ctx)
}

// repeatsFor makes a sample last a millisecond or so.
func repeatsFor(size int) int { return min(max(1, 16*bytesize.MiB/size), 200) }

func addrOf(data []byte) uintptr { return uintptr(unsafe.Pointer(&data[0])) }
