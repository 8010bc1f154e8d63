package report

import (
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const (
	mostRows     = 16
	rowHeight    = 20  // pixels
	finestPerRow = 200 // a segment shorter than a row divided by this is drawn together with its neighbours
	ticksPerRow  = 32
)

// Map is the pages and blocks of one pool.
type Map struct {
	Title    string
	Segments []gpumem.Segment
}

type drawing struct {
	Title                string
	Height               int
	Rows                 []row
	Pieces               []piece
	Ticks                []string
	RowSize, TickSize    string
	Blocks               int
	InUse, Pending, Free int
	Retired, LargestFree int

	rowBytes, drawn int
	odd             bool // neighbouring blocks alternate between two shades
}

type row struct {
	Y     int
	Label string
}

type piece struct {
	X, Width     string
	Y            int
	Class, Title string
}

// A group is segments that are drawn as one.
type group struct {
	first                 gpumem.Segment
	segments, size, inUse int
	blocks                int
}

// Drawing lays the pool's memory end to end, in rows, leaving out the addresses that have no pages.
func (m Map) Drawing() any {
	d := &drawing{Title: m.Title, rowBytes: 8 * bytesize.KiB}
	d.total(m.Segments)
	all := d.InUse + d.Pending + d.Retired + d.Free
	for all > mostRows*d.rowBytes || all > 4*d.rowBytes && d.rowBytes < 64*bytesize.MiB {
		d.rowBytes *= 2
	}
	d.RowSize, d.TickSize = roundBytes(d.rowBytes), roundBytes(d.rowBytes/ticksPerRow)
	for i := 1; i < ticksPerRow; i++ {
		d.Ticks = append(d.Ticks, percent(i, ticksPerRow))
	}
	for offset := 0; offset < all; offset += d.rowBytes {
		d.Rows = append(d.Rows, row{d.Height, roundBytes(offset)})
		d.Height += rowHeight
	}
	var g group
	for _, s := range m.Segments {
		if small := d.rowBytes / finestPerRow; s.Size >= small || g.size >= small {
			d.draw(g)
			g = group{}
		}
		g.add(s)
	}
	d.draw(g)
	return d
}

func (d *drawing) total(segments []gpumem.Segment) {
	for _, s := range segments {
		switch s.State {
		case gpumem.SegmentInUse:
			d.InUse += s.Size
			d.Blocks++
		case gpumem.SegmentFree:
			d.Free += s.Size
			d.LargestFree = max(d.LargestFree, s.Size)
		case gpumem.SegmentRetired:
			d.Retired += s.Size
		default:
			d.Pending += s.Size
		}
	}
}

func (g *group) add(s gpumem.Segment) {
	if g.segments++; g.segments == 1 {
		g.first = s
	}
	g.size += s.Size
	if s.State == gpumem.SegmentInUse {
		g.inUse += s.Size
		g.blocks++
	}
}

func (d *drawing) draw(g group) {
	class, title := d.describe(g)
	for rest := g.size; rest > 0; {
		offset := d.drawn % d.rowBytes
		size := min(rest, d.rowBytes-offset)
		d.Pieces = append(d.Pieces, piece{
			X: percent(offset, d.rowBytes), Width: percent(size, d.rowBytes), Y: d.drawn / d.rowBytes * rowHeight, Class: class, Title: title,
		})
		d.drawn += size
		rest -= size
	}
}

func (d *drawing) describe(g group) (class, title string) {
	place := fmt.Sprintf("%s at %#x", bytesize.Format(g.size), g.first.Ptr)
	if g.first.Stream != 0 {
		place += fmt.Sprintf(", stream %#x", g.first.Stream)
	}
	switch {
	case g.segments > 1 && g.blocks > 0:
		return "small", fmt.Sprintf("%s in use by %s small blocks, in %s", bytesize.Format(g.inUse), Count(g.blocks), place)
	case g.first.State == gpumem.SegmentInUse:
		class = "used"
		if d.odd = !d.odd; d.odd {
			class = "used odd"
		}
	case g.first.State == gpumem.SegmentFree:
		class = "free"
	case g.first.State == gpumem.SegmentRetired:
		class = "retired"
	default:
		class = "pending"
	}
	return class, g.first.State.String() + ": " + place
}
