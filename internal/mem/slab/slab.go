// Package slab makes objects of one cache line a page at a time. Made singly, those of different streams end up in
// the same pages, where each core's prefetcher keeps pulling in lines that other cores are writing.
package slab

// page fills 4 KiB when T is 64 bytes, with each item on its own line: the runtime puts 8 bytes in front.
type page[T any] struct {
	_     [56]byte
	items [63]T
}

// Slab hands out zero values. The zero Slab is ready; it is not safe for concurrent use.
type Slab[T any] struct {
	rest []T
}

// New returns an object that keeps its whole page alive.
func (s *Slab[T]) New() *T {
	if len(s.rest) == 0 {
		s.rest = new(page[T]).items[:]
	}
	item := &s.rest[0]
	s.rest = s.rest[1:]
	return item
}
