package safetensors

import "io"

// repackWindow is the most bytes that a repacker reads at a time.
const repackWindow = 1 << 20

// repacker joins runs of a packed type that start or end inside a byte. Bits left over in the last byte are zero.
type repacker struct {
	runs
	src    io.ReaderAt
	offset int64
}

func (r repacker) ReadAt(p []byte, offset int64) (int, error) {
	n := max(0, min(len(p), r.size()-int(offset)))
	clear(p[:n])
	begin := 8 * int(offset)
	end := min(begin+8*n, r.width*r.count)
	var window []byte // the tensor's bytes from windowStart
	windowStart := 0
	for bit := begin; bit < end; {
		from := r.source(bit)
		if from/8 >= windowStart+len(window) {
			windowStart = from / 8
			size := min(repackWindow, r.source(end-1)/8+1-windowStart)
			window = append(window[:0], make([]byte, size)...)
			if err := readFull(r.src, window, r.offset+int64(windowStart)); err != nil {
				return 0, err
			}
		}
		from -= 8 * windowStart
		count := min(r.width-bit%r.width, end-bit, 8*len(window)-from)
		orBits(p, bit-begin, window, from, count)
		bit += count
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// source is the place in the whole tensor of a bit of the part.
func (r runs) source(bit int) int { return r.first + bit/r.width*r.pitch + bit%r.width }

// orBits adds count bits of src to dst, low bits first.
func orBits(dst []byte, to int, src []byte, from, count int) {
	for count > 0 {
		n := min(8-to%8, 8-from%8, count)
		dst[to/8] |= src[from/8] >> (from % 8) & (0xff >> (8 - n)) << (to % 8)
		to, from, count = to+n, from+n, count-n
	}
}
