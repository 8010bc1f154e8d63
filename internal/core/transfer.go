package core

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"

	"github.com/gpumem/gpumem/internal/driver"
)

// Upload copies src into b in stream order, and is done with src on return.
func (b Buffer) Upload(ctx context.Context, s *Stream, src []byte) error {
	return b.transfer(ctx, s, src, Write)
}

// Download copies b into dst, after the work queued on s.
func (b Buffer) Download(ctx context.Context, s *Stream, dst []byte) error {
	return b.transfer(ctx, s, dst, Read)
}

func (b Buffer) transfer(ctx context.Context, s *Stream, data []byte, access Access) error {
	pin, err := b.Pin(s, access)
	if err != nil {
		return err
	}
	defer pin.Done()
	if len(data) != pin.Size {
		return fmt.Errorf("the slice has %d bytes and the buffer %d", len(data), pin.Size)
	}
	for offset := 0; offset < len(data); offset += bounceSize {
		if err := ctx.Err(); err != nil {
			return err
		}
		piece := data[offset:min(offset+bounceSize, len(data))]
		if err := s.stage(ctx, pin.Addr+uintptr(offset), pin.Kind, piece, access); err != nil {
			return err
		}
	}
	return nil
}

func (s *Stream) stage(ctx context.Context, addr uintptr, kind driver.Kind, piece []byte, access Access) error {
	stage, err := s.dev.staging.Alloc(s, len(piece))
	if err != nil {
		return fmt.Errorf("pinned staging memory: %w", err)
	}
	defer stage.Free() //nolint:errcheck // Fails only once the device has closed.
	pin, err := stage.Pin(s, Write)
	if err != nil {
		return err
	}
	defer pin.Done()
	if access == Write {
		copy(pin.Bytes(), piece)
		return s.CopyRows(kind, driver.Pinned, driver.Rows{Dst: addr, Src: pin.Addr, Width: len(piece), Count: 1})
	}
	if err := s.CopyRows(driver.Pinned, kind, driver.Rows{Dst: pin.Addr, Src: addr, Width: len(piece), Count: 1}); err != nil {
		return err
	}
	if err := s.line.Sync(ctx); err != nil {
		return err
	}
	copy(piece, pin.Bytes())
	return nil
}

// Load fills Dst from Src, starting at Offset. With a Width, it takes runs of that many bytes that start Pitch apart.
type Load struct {
	Dst          Buffer
	Src          io.ReaderAt
	Offset       int64
	Width, Pitch int
}

// Load fills buffers in stream order. It pulls loads on the calling goroutine, and is done with every Src on return.
// progress, which may be nil, is given the bytes read since its last call, and is never called concurrently.
func (s *Stream) Load(ctx context.Context, loads iter.Seq2[Load, error], progress func(bytes int)) error {
	for l, err := range loads {
		if err != nil {
			return err
		}
		data := make([]byte, l.Dst.Len())
		if l.Width == 0 {
			l.Width = len(data)
		}
		for at, offset := 0, l.Offset; at < len(data); at, offset = at+l.Width, offset+int64(l.Pitch) {
			run := data[at:min(at+l.Width, len(data))]
			if n, err := l.Src.ReadAt(run, offset); n < len(run) {
				if err == nil || errors.Is(err, io.EOF) {
					err = io.ErrUnexpectedEOF
				}
				return fmt.Errorf("read at offset %d: %w", offset+int64(n), err)
			}
		}
		if err := l.Dst.Upload(ctx, s, data); err != nil {
			return err
		}
		if progress != nil {
			progress(len(data))
		}
	}
	return nil
}
