package driver

// Copies is a list of copies, laid out as CUDA takes it. The three slices have one length. The zero value is empty.
type Copies struct {
	Dsts, Srcs []uintptr
	Sizes      []int
}

// Add appends a copy.
func (c *Copies) Add(dst, src uintptr, size int) {
	c.Dsts, c.Srcs, c.Sizes = append(c.Dsts, dst), append(c.Srcs, src), append(c.Sizes, size)
}

// Reset removes the copies and keeps their room.
func (c *Copies) Reset() { c.Dsts, c.Srcs, c.Sizes = c.Dsts[:0], c.Srcs[:0], c.Sizes[:0] }
