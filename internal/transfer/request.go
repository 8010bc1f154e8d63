package transfer

// widestElement is the bytes of the widest type. A run is cut only at multiples of it, so a span holds whole elements.
const widestElement = 8

// span is size bytes of a load, which go to the place at in its target.
type span struct {
	job      *load
	at, size int
}

// window is the bytes of a file from offset to end, which fit in a slot, and the spans among them.
type window struct {
	offset, end int64
	spans       []span
}

// request is windows that one reader yields in turn.
type request struct {
	file    *File
	windows []window
}

func (r *request) offset() int64 { return r.windows[0].offset }

func (r *request) last() *window { return &r.windows[len(r.windows)-1] }

// planner turns the loads of files into requests.
type planner struct {
	windowSize int
	open       request // may still grow; its file is nil if there is none
	submit     func(request)
}

// addSpan plans the next span of job, which starts at the given place in its target, and returns its size.
func (p *planner) addSpan(job *load, at int) int {
	src, file := &job.src, job.src.File
	offset := src.offsetOf(at)
	if p.open.file != file || offset < p.open.last().end || offset-p.open.last().end > file.Gap {
		p.flush()
		p.addWindow(file, offset)
	}
	size := src.sizeBefore(at, p.open.last().offset+int64(p.windowSize))
	if size == 0 {
		if file.Align > 0 || offset-p.open.offset() > file.Request-int64(p.windowSize) {
			p.flush()
		}
		p.addWindow(file, offset)
		size = src.sizeBefore(at, p.open.last().offset+int64(p.windowSize))
	}
	w := p.open.last()
	w.spans, w.end = append(w.spans, span{job, at, size}), src.offsetOf(at+size-1)+1
	return size
}

func (p *planner) addWindow(file *File, offset int64) {
	offset -= offset % int64(file.alignment())
	p.open.file, p.open.windows = file, append(p.open.windows, window{offset: offset})
}

func (p *planner) flush() {
	if p.open.file != nil {
		p.submit(p.open)
		p.open = request{}
	}
}

// sizeBefore is how many of the bytes from at onwards lie before limit in the file, with no wide gap among them.
func (s *Source) sizeBefore(at int, limit int64) int {
	width, pitch := int64(s.Size), int64(s.Size)
	if s.strided() {
		width, pitch = int64(s.Width), int64(s.Pitch)
	}
	room := max(limit-s.Offset, 0)
	end := room/pitch*width + min(room%pitch, width)
	end -= end % width % widestElement
	if pitch-width > s.File.Gap {
		end = min(end, (int64(at)/width+1)*width)
	}
	return max(int(min(end, int64(s.Size)))-at, 0)
}

// pack returns the span's bytes in data, which holds w, after closing the gaps between its runs.
func (sp span) pack(w *window, data []byte) []byte {
	src := &sp.job.src
	data = data[src.offsetOf(sp.at)-w.offset:]
	if src.strided() {
		src.joinRuns(data[:sp.size], data, sp.at)
	}
	return data[:sp.size]
}
