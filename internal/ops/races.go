package ops

import (
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/transfer"
)

// noteCopy takes rows whose Dst and Src are offsets in the views.
func noteCopy(s *core.Stream, dst, src core.Buffer, r driver.Rows) {
	r.Dst += uintptr(dst.Offset())
	r.Src += uintptr(src.Offset())
	to := dst.RaceAccess(true, streamrace.Rows(int(r.Dst), r.Width, r.DstPitch, r.Count)...)
	from := src.RaceAccess(false, streamrace.Rows(int(r.Src), r.Width, r.SrcPitch, r.Count)...)
	if ontoItself := to.Memory == from.Memory && r.Dst == r.Src && r.DstPitch == r.SrcPitch; !ontoItself {
		s.NoteAccess("copy", to, from)
	}
}

// accessList gathers accesses by allocation, so that a call's many copies are compared with another's in one pass.
type accessList struct {
	accesses []streamrace.Access
	index    map[accessKey]int
}

type accessKey struct {
	memory *streamrace.Memory
	write  bool
}

func (l *accessList) add(a streamrace.Access) {
	key := accessKey{a.Memory, a.Write}
	if at, known := l.index[key]; known {
		l.accesses[at].Spans = append(l.accesses[at].Spans, a.Spans...)
		return
	}
	l.index[key], l.accesses = len(l.accesses), append(l.accesses, a)
}

func noteBatch(s *core.Stream, copies []Copy, b *batch) {
	list := accessList{index: map[accessKey]int{}}
	for i, c := range copies {
		if b.ranges[i].Size > 0 {
			list.add(c.Dst.Buffer().RaceAccess(true, c.Dst.Buffer().RaceSpan()))
			list.add(c.Src.Buffer().RaceAccess(false, c.Src.Buffer().RaceSpan()))
		}
	}
	s.NoteAccess("batch", list.accesses...)
}

func noteIndexed(s *core.Stream, layers []*acquiredLayer, c IndexedCopy) {
	list := accessList{index: map[accessKey]int{}}
	for _, l := range layers {
		list.add(l.dst.RaceAccess(true, rowSpans(l.dst, c.DstRows, l.RowSize)...))
		list.add(l.src.RaceAccess(false, rowSpans(l.src, c.SrcRows, l.RowSize)...))
	}
	s.NoteAccess("copy of rows", list.accesses...)
}

func rowSpans(b core.Buffer, rows []int, size int) []streamrace.Span {
	spans := make([]streamrace.Span, len(rows))
	for i, row := range rows {
		spans[i] = streamrace.Span{Start: b.Offset() + row*size, End: b.Offset() + (row+1)*size}
	}
	return spans
}

// notePeerCopy notes the start of a copy that is in the order of both streams. Their last meeting notes its end.
func notePeerCopy(dst core.Buffer, dstStream *core.Stream, src core.Buffer, srcStream *core.Stream) {
	if !dstStream.ChecksRaces() || !srcStream.ChecksRaces() || dstStream.Capturing() || srcStream.Capturing() {
		return
	}
	dstStream.NoteFollows(srcStream)
	dstStream.NoteAccess("copy", dst.RaceAccess(true, dst.RaceSpan()), src.RaceAccess(false, src.RaceSpan()))
}

// noteTransfer returns what the CPU has waited for once the transfer is over: nothing, for an upload to GPU memory.
func noteTransfer(s *core.Stream, b core.Buffer, access core.Access) streamrace.Moment {
	if !s.ChecksRaces() || b.Len() == 0 {
		return streamrace.Moment{}
	}
	s.NoteWhole([...]string{core.Read: "download", core.Write: "upload"}[access], b, access)
	if access == core.Write && b.Kind() == driver.GPU {
		return streamrace.Moment{}
	}
	return s.RaceMoment()
}

// noteLoad is noteTransfer for an upload that ends with a call of done. It returns what to call instead.
func noteLoad(s *core.Stream, loader *transfer.Loader, b core.Buffer, done func()) func() {
	if !s.ChecksRaces() {
		return done
	}
	awaited := noteTransfer(s, b, core.Write)
	return func() {
		if !loader.Failed() {
			awaited.Reached()
		}
		done()
	}
}
