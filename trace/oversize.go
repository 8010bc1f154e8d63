package trace

import (
	"bytes"
	"errors"
	"io"
	"math"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/lenientcsv"
	"github.com/gpumem/gpumem/internal/format/sniff"
)

// refuseOversize finds a file that is past the limits by counting, which is many times quicker than parsing. It leaves
// pipes, short files and all other faults to the readers, and does not move r.
func refuseOversize(r io.Reader, most limits) error {
	file, ok := r.(interface {
		io.ReaderAt
		io.Seeker
	})
	if !ok {
		return nil
	}
	start, err := file.Seek(0, io.SeekCurrent)
	if err != nil || !hasByteAt(file, start+int64(most.lines/50)) {
		return nil //nolint:nilerr // a pipe cannot seek
	}
	content, err := unpack(io.NewSectionReader(file, start, math.MaxInt64-start), most.unpacked)
	if err != nil {
		return err
	}
	head, _ := content.Peek(sniff.HeadSize)
	if sniff.Detect(head) != sniff.Unknown || bytes.IndexByte(head, 0) >= 0 {
		return nil // a line end's byte means nothing in a pickle, or in UTF-16
	}
	buffer := make([]byte, 256*bytesize.KiB)
	for feeds, returns := 0, 0; err == nil; {
		var n int
		n, err = content.Read(buffer)
		feeds, returns = feeds+bytes.Count(buffer[:n], []byte("\n")), returns+bytes.Count(buffer[:n], []byte("\r"))
		if max(feeds, returns) > most.lines {
			return &ParseError{Line: most.lines + 1, Err: lenientcsv.TooManyLines(most.lines)}
		}
		if errors.Is(err, errTooLarge) {
			return &ParseError{Line: max(feeds, returns) + 1, Err: err}
		}
	}
	return nil
}

func hasByteAt(file io.ReaderAt, offset int64) bool {
	n, _ := file.ReadAt(make([]byte, 1), offset)
	return n == 1
}
