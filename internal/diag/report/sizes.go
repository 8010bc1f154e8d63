package report

import "math/bits"

// Sizes counts allocations in classes that are each four times the last, from 256 bytes. The zero value is empty.
type Sizes struct {
	classes [28]struct{ count, bytes int }
}

// Add counts one allocation.
func (s *Sizes) Add(size int) {
	class := min((bits.Len(uint(max(size-1, 0)>>8))+1)/2, len(s.classes)-1)
	s.classes[class].count++
	s.classes[class].bytes += size
}

type sizeRow struct {
	UpTo               string
	Count, Bytes       int
	CountBar, BytesBar string
}

// Rows is the classes from the least that is used to the greatest, for the template.
func (s *Sizes) Rows() any {
	first, last, mostCount, mostBytes := len(s.classes), -1, 0, 0
	for i, c := range s.classes {
		if c.count > 0 {
			first, last, mostCount, mostBytes = min(first, i), i, max(mostCount, c.count), max(mostBytes, c.bytes)
		}
	}
	var rows []sizeRow
	for i := first; i <= last; i++ {
		c := s.classes[i]
		rows = append(rows, sizeRow{roundBytes(256 << (2 * i)), c.count, c.bytes, percent(c.count, mostCount), percent(c.bytes, mostBytes)})
	}
	return rows
}
