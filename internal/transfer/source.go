package transfer

import (
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// Runs are read together with the gaps between them where that costs less than a read for each: if the gaps are
// tiny, or the runs narrow and not far apart.
const (
	tinyGap    = 4 * bytesize.KiB
	narrowRun  = 16 * bytesize.KiB
	nearPitch  = 128 * bytesize.KiB
	gatherSize = 512 * bytesize.KiB
)

// Source is Size bytes of a reader or else a file, from Offset. With a Width, they are runs of that many bytes that start
// Pitch apart.
type Source struct {
	Reader       io.ReaderAt
	File         *File
	Offset       int64
	Size         int
	Width, Pitch int
	// Converter, unless nil, takes the place of the copy to the target. Sizes and places count the bytes that it is given.
	Converter Converter
}

func (s *Source) check() error {
	switch {
	case s.Reader == nil && s.File == nil:
		return errors.New("the source is nil")
	case s.Offset < 0:
		return fmt.Errorf("the offset %d is negative", s.Offset)
	case s.Width < 0 || s.Width > 0 && (s.Pitch < s.Width || s.Size%s.Width != 0):
		return fmt.Errorf("%d bytes cannot be read as whole runs of %d that start %d apart", s.Size, s.Width, s.Pitch)
	}
	room := math.MaxInt64 - s.Offset - int64(s.Size)
	if room < 0 || s.strided() && int64(s.Size/s.Width-1) > room/int64(s.Pitch-s.Width) {
		return fmt.Errorf("%d bytes from offset %d end beyond the greatest offset", s.Size, s.Offset)
	}
	return nil
}

func (s *Source) strided() bool { return s.Width != 0 && s.Pitch != s.Width }

func (s *Source) gathers() bool {
	return s.strided() && s.Pitch <= nearPitch && (s.Width < narrowRun || s.Pitch-s.Width <= tinyGap)
}

// pieceSize is at most limit, and less where a piece would mean reading many times its size.
func (s *Source) pieceSize(limit int) int {
	if !s.gathers() {
		return limit
	}
	const readsInPiece = 8
	return min(limit, readsInPiece*(gatherSize/s.Pitch)*s.Width)
}

// offsetOf finds the byte that goes to the given place in the destination.
func (s *Source) offsetOf(at int) int64 {
	if !s.strided() {
		return s.Offset + int64(at)
	}
	return s.Offset + int64(at/s.Width)*int64(s.Pitch) + int64(at%s.Width)
}

// read fills dst with the bytes from at onwards. It may replace scratch with a larger one.
func (s *Source) read(dst []byte, at int, scratch *[]byte) error {
	for len(dst) > 0 {
		var err error
		n := len(dst)
		switch {
		case s.gathers():
			n = min(n, gatherSize/s.Pitch*s.Width-at%s.Width)
			err = s.gather(dst[:n], at, scratch)
		case s.strided():
			n = min(n, s.Width-at%s.Width)
			fallthrough
		default:
			err = s.readFull(dst[:n], s.offsetOf(at))
		}
		if err != nil {
			return err
		}
		dst, at = dst[n:], at+n
	}
	return nil
}

// gather fills dst with one read.
func (s *Source) gather(dst []byte, at int, scratch *[]byte) error {
	size := int(s.offsetOf(at+len(dst)-1)-s.offsetOf(at)) + 1
	if len(*scratch) < size {
		*scratch = make([]byte, min(2*size, gatherSize))
	}
	span := (*scratch)[:size]
	if err := s.readFull(span, s.offsetOf(at)); err != nil {
		return err
	}
	s.joinRuns(dst, span, at)
	return nil
}

// joinRuns fills dst with the bytes from at onwards. stored has them with their gaps, and may start where dst does.
func (s *Source) joinRuns(dst, stored []byte, at int) {
	for from, run := 0, s.Width-at%s.Width; len(dst) > 0; from, run = from+run+s.Pitch-s.Width, s.Width {
		dst = dst[copy(dst, stored[from:min(from+run, len(stored))]):]
	}
}

func (s *Source) readFull(dst []byte, offset int64) error {
	for len(dst) > 0 {
		n, err := s.Reader.ReadAt(dst, offset)
		if n < 0 || n > len(dst) {
			n, err = 0, fmt.Errorf("the source reported %d bytes for a read of %d", n, len(dst))
		}
		dst, offset = dst[n:], offset+int64(n)
		switch {
		case errors.Is(err, io.EOF) && len(dst) == 0:
			return nil
		case errors.Is(err, io.EOF):
			err = io.ErrUnexpectedEOF
		case err == nil && n == 0:
			err = io.ErrNoProgress
		}
		if err != nil {
			return fmt.Errorf("read at offset %d: %w", offset, err)
		}
	}
	return nil
}
