package selfcheck

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap"
)

// hostmapCheck has a kernel read scattered writes of the CPU's, and the CPU read the kernel's. The detail says
// why the path is not a better one.
func hostmapCheck(ctx context.Context, dev *gpumem.Device) (path, detail string, err error) {
	a, err := hostmap.New(ctx, dev, hostmap.Config{Name: "check"})
	if err != nil {
		return "", "", err
	}
	defer func() { err = errors.Join(err, a.Close()) }()
	path, detail = a.Path().String(), fmt.Sprintf("%d scattered ranges each way", hostmapPieces)
	if a.Reason() != "" {
		detail += "; " + a.Reason()
	}
	s, err := dev.NewStream()
	if err != nil {
		return path, detail, err
	}
	defer s.Close()
	block, err := a.Alloc(hostmapPieces * hostmapPitch)
	if err != nil {
		return path, detail, err
	}
	defer block.Free()
	return path, detail, hostmapRoundTrip(ctx, a, s, block)
}

// Each piece is copied from the first half of its stretch of the block to the second. The sizes are odd on purpose.
const (
	hostmapPieces = 64
	hostmapPiece  = 301
	hostmapPitch  = 4098
)

func hostmapRoundTrip(ctx context.Context, a *hostmap.Allocator, s *gpumem.Stream, block *hostmap.Block) error {
	sent := make([]byte, block.Len())
	rand.Read(sent)
	var written, copied []hostmap.Range
	var copies []gpumem.Copy
	for at := 0; at < block.Len(); at += hostmapPitch {
		_, writeErr := block.WriteAt(sent[at:at+hostmapPiece], int64(at))
		src, srcErr := block.Buffer().Slice(at, hostmapPiece)
		dst, dstErr := block.Buffer().Slice(at+hostmapPitch/2, hostmapPiece)
		if err := errors.Join(writeErr, srcErr, dstErr); err != nil {
			return err
		}
		written, copied = append(written, block.Range(at, hostmapPiece)), append(copied, block.Range(at+hostmapPitch/2, hostmapPiece))
		copies = append(copies, gpumem.Copy{Dst: dst, Src: src})
	}
	if err := a.Flush(ctx, written...); err != nil {
		return err
	}
	if err := s.CopyBatch(copies); err != nil {
		return err
	}
	if err := a.Fetch(ctx, s, copied...); err != nil {
		return err
	}
	got := make([]byte, hostmapPiece)
	for at := 0; at < block.Len(); at += hostmapPitch {
		if _, err := block.ReadAt(got, int64(at+hostmapPitch/2)); err != nil {
			return err
		}
		if !bytes.Equal(got, sent[at:at+hostmapPiece]) {
			return fmt.Errorf("the %d bytes written at offset %d came back changed", hostmapPiece, at)
		}
	}
	return nil
}
