package transfer

import (
	"context"
	"io"
	"sync/atomic"
)

// File is storage whose every request is costly, such as a cold disk or a server. The sources of a file that are added
// in the order of their offsets are read together, in these stages:
//
//  1. The planner cuts them into spans, gathers neighbouring spans into windows, and neighbouring windows into requests.
//  2. A worker opens a request, and reads each of its windows into a staging slot or else into scratch memory.
//  3. The spans of a strided source are packed where they lie, so that each span is one run of bytes.
//  4. Each span is copied to its target, or given to its source's [Converter].
type File struct {
	// Open starts to read size bytes. With an Align, the last of them may lie beyond the end of the file.
	Open func(ctx context.Context, offset, size int64) (io.ReadCloser, error)
	Style

	refusedStaging atomic.Bool
}

// Style is how a file likes to be read.
type Style struct {
	// Request is the most bytes to ask for at once. It costs no memory, and is never less than one window.
	Request int64
	// Gap is the most unwanted bytes to read rather than make another request.
	Gap int64
	// Align, unless 0, is a power of two that divides the offset, size and address of every read. Each request is then
	// one window.
	Align int
	// Depth is how many requests to have under way.
	Depth int
}

// RefusedStaging reports whether the system could not read into pinned memory, so that the bytes took one more copy.
func (f *File) RefusedStaging() bool { return f.refusedStaging.Load() }

func (s Style) alignment() int { return max(s.Align, 1) }
