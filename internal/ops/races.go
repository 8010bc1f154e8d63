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

// noteBatch gathers the copies by allocation, so that a batch is compared with another in one pass.
func noteBatch(s *core.Stream, copies []Copy, b *batch) {
	type side struct {
		memory *streamrace.Memory
		write  bool
	}
	var accesses []streamrace.Access
	index := map[side]int{}
	add := func(a streamrace.Access) {
		if at, known := index[side{a.Memory, a.Write}]; known {
			accesses[at].Spans = append(accesses[at].Spans, a.Spans...)
			return
		}
		index[side{a.Memory, a.Write}], accesses = len(accesses), append(accesses, a)
	}
	for i, c := range copies {
		if b.ranges[i].Size > 0 {
			add(c.Dst.Buffer().RaceAccess(true, c.Dst.Buffer().RaceSpan()))
			add(c.Src.Buffer().RaceAccess(false, c.Src.Buffer().RaceSpan()))
		}
	}
	s.NoteAccess("batch", accesses...)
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
