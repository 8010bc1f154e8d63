package ops

import (
	"context"
	"fmt"
	"io"
	"iter"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/sys/callargs"
	"github.com/gpumem/gpumem/internal/transfer"
)

// Upload copies src into b in stream order, and is done with src on return.
func Upload(ctx context.Context, b core.Buffer, s *core.Stream, src []byte) error {
	return moveSlice(ctx, b, s, src, core.Write)
}

// Download copies b into dst, after the work queued on s.
func Download(ctx context.Context, b core.Buffer, s *core.Stream, dst []byte) error {
	return moveSlice(ctx, b, s, dst, core.Read)
}

func moveSlice(ctx context.Context, b core.Buffer, s *core.Stream, data []byte, access core.Access) error {
	if err := enterTransfer(ctx, s); err != nil {
		return err
	}
	defer s.Device().Exit()
	ref, err := b.Acquire(s, access)
	if err != nil {
		return err
	}
	defer ref.Release()
	if len(data) != ref.Size {
		return fmt.Errorf("the slice has %d bytes and the buffer %d", len(data), ref.Size)
	}
	awaited := noteTransfer(s, b, access)
	if access == core.Write {
		return s.Device().CountCopy(core.DirectionOf(ref.Kind, driver.Host), ref.Size, s.NoteWaited(awaited, stateOf(s.Device()).transfers.Upload(ctx, target(s, ref), data)))
	}
	return s.Device().CountCopy(core.DirectionOf(driver.Host, ref.Kind), ref.Size, s.NoteWaited(awaited, stateOf(s.Device()).transfers.Download(ctx, data, target(s, ref))))
}

// enterTransfer keeps the staging memory until the device's Exit.
func enterTransfer(ctx context.Context, s *core.Stream) error {
	if err := callargs.CheckContext(ctx); err != nil {
		return err
	}
	if err := s.Check(); err != nil {
		return err
	}
	if s.Capturing() {
		return core.ErrNeedsCPU
	}
	return s.Device().Enter()
}

func target(s *core.Stream, ref core.Ref) transfer.Target {
	return transfer.Target{Timeline: s.Timeline(), Addr: ref.Addr, Kind: ref.Kind}
}

// LoadItem is one buffer of a Load: Dst is filled from File if there is one, or else from Src, starting at Offset. With a
// Width, it takes runs of that many bytes that start Pitch apart. With a Conversion, it takes Stored bytes, and the caller
// has checked that Dst has room for what they become.
type LoadItem struct {
	Dst          core.Buffer
	Src          io.ReaderAt
	File         *transfer.File
	Offset       int64
	Width, Pitch int
	Conversion   *kernels.Conversion
	Stored       int
}

// Load fills buffers that do not overlap, in stream order. It pulls loads on the calling goroutine while others read
// the earlier ones, and is done with every Src on return. progress, which may be nil, is given the bytes read since
// its last call, on any goroutine but never on two at once.
func Load(ctx context.Context, s *core.Stream, loads iter.Seq2[LoadItem, error], progress func(bytes int)) (err error) {
	if err := enterTransfer(ctx, s); err != nil {
		return err
	}
	defer s.Device().Exit()
	loader := stateOf(s.Device()).transfers.NewLoader(ctx, s.Timeline(), progress)
	defer func() { err = loader.Wait() }() // also if the iterator panics
	if loader.Failed() {
		return nil
	}
	for load, err := range loads {
		if err == nil {
			err = startLoad(s, loader, load)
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

func startLoad(s *core.Stream, loader *transfer.Loader, l LoadItem) error {
	ref, err := l.Dst.Acquire(s, core.Write)
	if err != nil {
		return err
	}
	src := transfer.Source{Reader: l.Src, File: l.File, Offset: l.Offset, Size: ref.Size, Width: l.Width, Pitch: l.Pitch}
	if l.Conversion != nil {
		src.Size = l.Stored
		if src.Converter, err = newConverter(s, ref, l.Conversion); err != nil {
			ref.Release()
			return err
		}
	}
	loader.Add(target(s, ref), src, noteLoad(s, loader, l.Dst, ref.Release))
	return s.Device().CountCopy(core.DirectionOf(ref.Kind, driver.Host), src.Size, nil)
}
