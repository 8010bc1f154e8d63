package core

import (
	"context"
	"fmt"
	"io"
	"iter"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/callargs"
	"github.com/gpumem/gpumem/internal/transfer"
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
	if err := s.enterTransfer(ctx); err != nil {
		return err
	}
	defer s.dev.Exit()
	pin, err := b.Acquire(s, access)
	if err != nil {
		return err
	}
	defer pin.Release()
	if len(data) != pin.Size {
		return fmt.Errorf("the slice has %d bytes and the buffer %d", len(data), pin.Size)
	}
	awaited := s.noteTransfer(b, access)
	if access == Write {
		return s.dev.CountCopy(directions[pin.Kind][driver.Host], pin.Size, s.NoteWaited(awaited, s.dev.transfers.Upload(ctx, s.target(pin), data)))
	}
	return s.dev.CountCopy(directions[driver.Host][pin.Kind], pin.Size, s.NoteWaited(awaited, s.dev.transfers.Download(ctx, data, s.target(pin))))
}

// enterTransfer keeps the staging memory until the device's Exit.
func (s *Stream) enterTransfer(ctx context.Context) error {
	if err := callargs.CheckContext(ctx); err != nil {
		return err
	}
	if err := s.Check(); err != nil {
		return err
	}
	if s.Capturing() {
		return errNeedsCPU
	}
	return s.dev.Enter()
}

func (s *Stream) target(pin Ref) transfer.Target {
	return transfer.Target{Line: s.timeline, Addr: pin.Addr, Kind: pin.Kind}
}

// Load fills Dst from Src, starting at Offset. With a Width, it takes runs of that many bytes that start Pitch apart.
type Load struct {
	Dst          Buffer
	Src          io.ReaderAt
	Offset       int64
	Width, Pitch int
}

// Load fills buffers that do not overlap, in stream order. It pulls loads on the calling goroutine while others read
// the earlier ones, and is done with every Src on return. progress, which may be nil, is given the bytes filled since
// its last call, on any goroutine but never on two at once.
func (s *Stream) Load(ctx context.Context, loads iter.Seq2[Load, error], progress func(bytes int)) (err error) {
	if err := s.enterTransfer(ctx); err != nil {
		return err
	}
	defer s.dev.Exit()
	loader := s.dev.transfers.NewLoader(ctx, s.timeline, progress)
	defer func() { err = loader.Wait() }() // also if the iterator panics
	if loader.Failed() {
		return nil
	}
	for load, err := range loads {
		if err == nil {
			err = s.startLoad(loader, load)
		}
		if err != nil {
			loader.Fail(err)
		}
		if loader.Failed() {
			break
		}
	}
	return nil
}

func (s *Stream) startLoad(loader *transfer.Loader, l Load) error {
	pin, err := l.Dst.Acquire(s, Write)
	if err != nil {
		return err
	}
	src := transfer.Source{Reader: l.Src, Offset: l.Offset, Size: pin.Size, Width: l.Width, Pitch: l.Pitch}
	loader.Add(s.target(pin), src, s.noteLoad(loader, l.Dst, pin.Release))
	return s.dev.CountCopy(directions[pin.Kind][driver.Host], pin.Size, nil)
}

func (d *Device) closeTransfers() error {
	if err := AwaitAll(d.transfers.Marks()); err != nil {
		return err
	}
	d.transfers.Close(&d.releases)
	return nil
}
