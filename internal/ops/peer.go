package ops

import (
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// CopyFromPeer queues a copy of src, which belongs to the device of srcStream, in the order of both streams.
func CopyFromPeer(b core.Buffer, s *core.Stream, src core.Buffer, srcStream *core.Stream) error {
	return withPeerCopy(b, s, src, srcStream, func(c peerCopy) error {
		to, from := s.Device(), srcStream.Device()
		switch {
		case sameGPU(to, from), to.SharesDriver(from) && c.from.Kind != driver.GPU:
			return c.between(func() error { return CopyRows(s, c.to.Kind, c.from.Kind, c.rows()) })
		case to.SharesDriver(from) && c.to.Kind != driver.GPU:
			return c.between(func() error { return CopyRows(srcStream, c.to.Kind, c.from.Kind, c.rows()) })
		}
		path, err := FindPeerPath(to, from)
		switch {
		case err != nil:
			return err
		case !path.Direct:
			return c.staged()
		}
		if err = c.openSource(); errors.Is(err, errors.ErrUnsupported) {
			to.Logger().Warn("staging a copy between GPUs that have peer access", "from", from.Info().Name(), "reason", err)
			return c.staged()
		} else if err != nil {
			return err
		}
		return c.direct()
	})
}

// peerCopy is a copy whose devices have been entered and whose buffers are acquired, each on its own device's stream.
type peerCopy struct {
	to, from             core.Ref
	dstStream, srcStream *core.Stream
	paged                bool // the source is known to be mapped pages
}

func withPeerCopy(dst core.Buffer, dstStream *core.Stream, src core.Buffer, srcStream *core.Stream, queue func(peerCopy) error) error {
	to, err := enterAndAcquire(dst, dstStream, core.Write)
	if err != nil {
		return fmt.Errorf("destination: %w", err)
	}
	defer dstStream.Device().Exit()
	defer to.Release()
	from, err := enterAndAcquire(src, srcStream, core.Read)
	if err != nil {
		return fmt.Errorf("source: %w", err)
	}
	defer srcStream.Device().Exit()
	defer from.Release()
	if to.Size != from.Size {
		return fmt.Errorf("the source has %d bytes and the destination %d", from.Size, to.Size)
	}
	if to.Size == 0 {
		return nil
	}
	notePeerCopy(dst, dstStream, src, srcStream)
	way := core.DirectionOf(to.Kind, from.Kind)
	if way == core.DeviceToDevice && dstStream.Device() != srcStream.Device() {
		way = core.FromPeer
	}
	return dstStream.Device().CountCopy(way, to.Size, queue(peerCopy{to, from, dstStream, srcStream, src.Allocator().UsesVirtualMemory()}))
}

func enterAndAcquire(b core.Buffer, s *core.Stream, access core.Access) (core.Ref, error) {
	if err := s.Enter(); err != nil {
		return core.Ref{}, err
	}
	// The ref keeps a capture from beginning afterwards.
	var ref core.Ref
	err := s.BeginUncapturedCall("a copy between devices")
	if err == nil {
		ref, err = b.Acquire(s, access)
		s.EndCall()
	}
	if err != nil {
		s.Device().Exit()
	}
	return ref, err
}

func (c peerCopy) rows() driver.Rows {
	return oneRow(kernels.Range{Dst: c.to.Addr, Src: c.from.Addr, Size: c.to.Size})
}

// between runs queue between two meetings of the streams. A device knows only of its own stream's use of a buffer,
// so the second meeting is what makes Free and Close on either side wait for the other's part.
func (c peerCopy) between(queue func() error) error {
	if err := c.meet(); err != nil {
		return err
	}
	err := queue()
	if unmet := c.meet(); unmet != nil {
		// Only the refs protect the memory now, so they must outlast the work.
		return errors.Join(err, unmet, core.AwaitAll([]timeline.Mark{c.dstStream.Timeline().Now(), c.srcStream.Timeline().Now()}))
	}
	return err
}

// meet makes later work on each stream wait for the earlier work on the other.
func (c peerCopy) meet() error {
	if err := follow(c.dstStream, c.srcStream); err != nil {
		return err
	}
	return follow(c.srcStream, c.dstStream)
}

// openSource lets the destination's GPU reach a source of mapped pages, which EnablePeer does not cover. Only the
// driver knows what lies under wrapped memory or a resource's.
func (c peerCopy) openSource() error {
	to, from := c.dstStream.Device().Driver().Optional().Peers, c.srcStream.Device().Driver().Optional().Peers
	if !c.paged {
		if backing, err := from.BackingOf(c.from.Addr); err != nil || !backing.Mapped {
			return err
		}
	}
	return from.GrantPeer(to.AsPeer(), c.from.Addr, c.from.Size)
}

// direct copies from a source that has been opened.
func (c peerCopy) direct() error {
	to, from := c.dstStream.Device().Driver().Optional().Peers, c.srcStream.Device().Driver().Optional().Peers
	return c.between(func() error {
		return c.dstStream.Timeline().Queue(func(handle driver.Stream) error {
			return to.CopyFromPeer(handle, c.to.Addr, from.AsPeer(), c.from.Addr, c.to.Size)
		})
	})
}

// staged has the source fill one half of some pinned memory while the destination empties the other.
func (c peerCopy) staged() error {
	size := c.to.Size
	stage, err := stateOf(c.srcStream.Device()).transfers.Relay(c.srcStream.Timeline(), size)
	if err != nil {
		return err
	}
	defer stage.Release() // The last meeting puts the destination's part in the source's order too.
	piece := stage.Size / 2
	stageKind := driver.Host // as the destination sees it
	if c.dstStream.Device().SharesDriver(c.srcStream.Device()) {
		stageKind = driver.Pinned
	}
	return c.between(func() (err error) {
		for done := 0; done < size && err == nil; done += piece {
			half, n := stage.Addr+uintptr(done%stage.Size), min(piece, size-done)
			err = CopyRows(c.srcStream, driver.Pinned, c.from.Kind, oneRow(kernels.Range{Dst: half, Src: c.from.Addr + uintptr(done), Size: n}))
			if err == nil {
				err = c.meet()
			}
			if err == nil {
				err = CopyRows(c.dstStream, c.to.Kind, stageKind, oneRow(kernels.Range{Dst: c.to.Addr + uintptr(done), Src: half, Size: n}))
			}
		}
		return err
	})
}

// follow makes later work on s wait for the work queued so far on first, which may be any device's.
func follow(s *core.Stream, first *core.Stream) error {
	if !s.Device().SharesDriver(first.Device()) {
		s.NoteFollows(first)
		return followOnCPU(s, first)
	}
	e, err := first.Device().NewEvent(false)
	if err != nil {
		return err
	}
	defer e.Close()
	if err := first.Record(e); err != nil {
		return err
	}
	return s.Wait(e)
}

func followOnCPU(s *core.Stream, first *core.Stream) error {
	reached := make(chan struct{})
	if err := first.QueueOnCPU(func() { close(reached) }); err != nil {
		return err
	}
	return s.QueueOnCPU(func() {
		// A lost device never runs the function above.
		for first.Device().Driver().Latch().Err() == nil {
			select {
			case <-reached:
				return
			case <-time.After(10 * time.Millisecond):
			}
		}
		s.Timeline().Fail(fmt.Errorf("a copy between devices failed on %s: %w", first.Device().Info().Name(), first.Device().Driver().Latch().Err()))
	})
}
