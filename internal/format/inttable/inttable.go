// Package inttable keeps a long table of integers in few bytes, with any cell readable in constant time. Each column
// of each chunk of rows takes only the bits that tell its values apart. General compressors cannot read a single cell.
package inttable

import (
	"math/bits"
	"slices"
)

const (
	chunkRows   = 1024
	mostPalette = 16 // it is searched from end to end
	columnBytes = 80 // the size of a column, besides its slices
)

// Table grows a row at a time. Any number of goroutines may read one that no longer changes.
type Table struct {
	chunks [][]column
	open   [][]uint64 // the rows after the last chunk, by column
	rows   int
	bytes  int
}

// A column holds a code for each row. The value is palette[code] or, without a palette, base + code*step.
type column struct {
	base, step uint64
	palette    []uint64
	width      uint // of a code, in bits
	codes      []uint64
}

// Len is the number of rows.
func (t *Table) Len() int { return t.rows }

// Bytes is about how much memory the table holds.
func (t *Table) Bytes() int { return t.bytes }

// Append adds a row. All rows must be equally long.
func (t *Table) Append(row ...uint64) {
	if t.open == nil {
		t.open = make([][]uint64, len(row))
	}
	for i, value := range row {
		t.open[i] = append(t.open[i], value)
	}
	if t.rows++; t.rows%chunkRows != 0 {
		return
	}
	chunk := make([]column, len(row))
	for i, values := range t.open {
		chunk[i], t.open[i] = pack(values), values[:0]
		t.bytes += columnBytes + 8*(cap(chunk[i].codes)+cap(chunk[i].palette))
	}
	t.chunks = append(t.chunks, chunk)
}

// At returns one cell.
func (t *Table) At(row, col int) uint64 {
	chunk, i := uint(row)/chunkRows, uint(row)%chunkRows
	if chunk == uint(len(t.chunks)) {
		return t.open[col][i]
	}
	c := &t.chunks[chunk][col]
	if c.width == 0 {
		return c.base
	}
	word, shift := i*c.width/64, i*c.width%64
	code := c.codes[word] >> shift
	if shift+c.width > 64 {
		code |= c.codes[word+1] << (64 - shift)
	}
	code &= 1<<c.width - 1
	if c.palette != nil {
		return c.palette[code]
	}
	return c.base + code*c.step
}

// Release is for a reader that goes through the table once. Called after each row, it frees the chunks that are done.
func (t *Table) Release(row int) {
	if (row+1)%chunkRows == 0 {
		t.chunks[row/chunkRows] = nil
	}
}

func pack(values []uint64) column {
	c := column{base: slices.Min(values)}
	for i := 0; i < len(values) && c.step != 1; i++ {
		c.step = gcd(values[i]-c.base, c.step)
	}
	if c.step == 0 {
		return c
	}
	c.width = uint(bits.Len64((slices.Max(values) - c.base) / c.step))
	if c.width > uint(bits.Len(mostPalette)) {
		if c.palette = distinct(values); c.palette != nil {
			c.width = uint(bits.Len(uint(len(c.palette) - 1)))
		}
	}
	c.codes = slices.Grow(c.codes, int(c.width*chunkRows/64))[:c.width*chunkRows/64] // so that cap is the true size
	for i, value := range values {
		code := (value - c.base) / c.step
		if c.palette != nil {
			code = uint64(slices.Index(c.palette, value))
		}
		word, shift := uint(i)*c.width/64, uint(i)*c.width%64
		c.codes[word] |= code << shift
		if shift+c.width > 64 {
			c.codes[word+1] = code >> (64 - shift)
		}
	}
	return c
}

// distinct gives nil if there are too many values for a palette.
func distinct(values []uint64) []uint64 {
	seen := make([]uint64, 0, mostPalette)
	for _, value := range values {
		if !slices.Contains(seen, value) {
			if len(seen) == mostPalette {
				return nil
			}
			seen = append(seen, value)
		}
	}
	return slices.Clone(seen)
}

func gcd(a, b uint64) uint64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
