package dlpack

import (
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Stream is a stream as Python's __dlpack__ names it: a CUstream, or one of the constants.
type Stream int64

// The streams that are not handles.
const (
	// NoSync leaves all ordering to the other side.
	NoSync Stream = -1
	// Unnamed is Python's None: the legacy default stream for GPU memory, and the CPU for the rest.
	Unnamed Stream = 0
	// LegacyDefault is CUDA's default stream, which PyTorch uses unless it is told otherwise.
	LegacyDefault Stream = 1
	// PerThreadDefault is ordered through LegacyDefault, with which CUDA synchronises it.
	PerThreadDefault Stream = 2
)

// StreamOf names s for a producer's __dlpack__, which then makes s wait for the tensor.
func StreamOf(s *gpumem.Stream) Stream { return max(Stream(s.Handle()), LegacyDefault) }

// adoptStream makes another framework's stream usable until done is called. Memory used on it is reused only after the
// work that is queued on it by then.
func adoptStream(ours *gpumem.Stream, theirs Stream) (s *gpumem.Stream, done func(), err error) {
	switch {
	case theirs < 0:
		return nil, nil, fmt.Errorf("%d is not a stream; pass a CUstream, or -1 for none", theirs)
	case theirs <= PerThreadDefault:
		theirs = LegacyDefault
	case theirs == StreamOf(ours):
		return ours, func() {}, nil
	}
	if s, err = ours.Device().AdoptStream(uintptr(theirs)); err != nil {
		return nil, nil, err
	}
	return s, func() { closeAfterCapture(s) }, nil
}

// closeAfterCapture closes s, and keeps retrying in the background while a graph capture prevents that. After any other
// failure the stream stays open, which is safe, until its device closes.
func closeAfterCapture(s *gpumem.Stream) {
	const retry = 10 * time.Millisecond
	if errors.Is(s.Close(), timeline.ErrCapturing) {
		time.AfterFunc(retry, func() { closeAfterCapture(s) })
	}
}

// waitStream makes later work on next wait for the work queued on first so far.
func waitStream(first, next *gpumem.Stream) error {
	(*core.Stream)(next).NoteFollows((*core.Stream)(first))
	return (*core.Stream)(first).Timeline().Now().Precede((*core.Stream)(next).Timeline())
}
