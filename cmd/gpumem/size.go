package main

import "github.com/gpumem/gpumem/internal/format/sizetext"

// sizeFlag is a flag that takes a byte count with an optional unit.
type sizeFlag int

func (s *sizeFlag) UnmarshalText(text []byte) error {
	size, err := sizetext.Parse(string(text))
	*s = sizeFlag(size)
	return err
}
