package gpumem

import (
	"cmp"
	"context"
	"strings"

	"github.com/gpumem/gpumem/internal/format/elemtext"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

const (
	// As in NumPy, a tensor of more than longTensor elements shows edgeEntries at each end of each dimension.
	longTensor  = 1000
	edgeEntries = 3
	// textWindow is how many elements are downloaded at a time. A window of a packed type starts on a byte.
	textWindow = 1 << 14
)

// Text waits for the work queued on s, and prints the tensor's values in nested brackets. A tensor of more than
// 1,000 elements is shortened to the first and last three entries of each dimension, and only those are read.
func (t Tensor) Text(ctx context.Context, s *Stream) (string, error) {
	if err := cmp.Or(callargs.CheckContext(ctx), t.check()); err != nil {
		return "", fail("print", err)
	}
	if t.Len() == 0 {
		if _, err := t.buf.core().Ptr(s.core()); err != nil { // Nothing is read, but s must still suit t.
			return "", fail("print", err)
		}
		return "[]", nil
	}
	p := printer{tensor: t, windowStart: -1, fetch: func(offset int, into []byte) error {
		view, err := t.buf.core().Slice(offset, len(into))
		if err != nil {
			return err
		}
		return ops.Download(ctx, view, s.core(), into)
	}}
	if err := p.walk(0, 0); err != nil {
		return "", fail("print", err)
	}
	return p.join(), nil
}

// printer collects a tensor's text as cells, so that they can all be given the width of the widest.
type printer struct {
	tensor      Tensor
	fetch       func(offset int, into []byte) error
	window      []byte
	windowStart int

	gap   strings.Builder // what has been printed since the last cell
	cells []cell
}

type cell struct{ before, value string }

func (p *printer) walk(dim, first int) error {
	dims := p.tensor.shape.dims()
	if dim == len(dims) {
		return p.element(first)
	}
	separator := ", "
	if inner := len(dims) - dim - 1; inner > 0 {
		separator = "," + strings.Repeat("\n", inner) + strings.Repeat(" ", dim+1)
	}
	extent, stride := dims[dim], volume(dims[dim+1:])
	p.gap.WriteByte('[')
	for i := 0; i < extent; i++ {
		if i > 0 {
			p.gap.WriteString(separator)
		}
		if i == edgeEntries && extent > 2*edgeEntries && p.tensor.Len() > longTensor {
			p.gap.WriteString("..." + separator)
			i = extent - edgeEntries
		}
		if err := p.walk(dim+1, first+i*stride); err != nil {
			return err
		}
	}
	p.gap.WriteByte(']')
	return nil
}

func (p *printer) element(index int) error {
	t := p.tensor
	if start := index / textWindow * textWindow; start != p.windowStart {
		offset := start * t.elem.Bits() / 8
		p.window = make([]byte, min(textWindow*t.elem.Bits()/8, t.buf.Len()-offset))
		if err := p.fetch(offset, p.window); err != nil {
			return err
		}
		p.windowStart = start
	}
	p.cells = append(p.cells, cell{p.gap.String(), elemtext.At(t.elem, p.window, index-p.windowStart)})
	p.gap.Reset()
	return nil
}

func (p *printer) join() string {
	width := 0
	for _, c := range p.cells {
		width = max(width, len(c.value))
	}
	var text strings.Builder
	for _, c := range p.cells {
		text.WriteString(c.before + strings.Repeat(" ", width-len(c.value)) + c.value)
	}
	return text.String() + p.gap.String()
}
