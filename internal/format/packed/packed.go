// Package packed reads and writes little-endian elements of 4, 6, 8, 16, 32 or 64 bits that lie side by side,
// low bits first.
package packed

import "encoding/binary"

// Get returns the bits of the element at index.
func Get(data []byte, width, index int) uint64 {
	switch width {
	case 8:
		return uint64(data[index])
	case 16:
		return uint64(binary.LittleEndian.Uint16(data[2*index:]))
	case 32:
		return uint64(binary.LittleEndian.Uint32(data[4*index:]))
	case 64:
		return binary.LittleEndian.Uint64(data[8*index:])
	}
	at, shift := index*width/8, index*width%8
	window := uint64(data[at])
	if shift+width > 8 {
		window |= uint64(data[at+1]) << 8
	}
	return window >> shift & (1<<width - 1)
}

// Append stores the low bits of code as the element at index. It zeroes the rest of the last byte that it touches,
// so elements must be stored in order.
func Append(data []byte, width, index int, code uint64) {
	switch width {
	case 8:
		data[index] = byte(code)
	case 16:
		binary.LittleEndian.PutUint16(data[2*index:], uint16(code))
	case 32:
		binary.LittleEndian.PutUint32(data[4*index:], uint32(code))
	case 64:
		binary.LittleEndian.PutUint64(data[8*index:], code)
	default:
		at, shift := index*width/8, index*width%8
		window := code & (1<<width - 1) << shift
		data[at] = data[at]&(1<<shift-1) | byte(window)
		if shift+width > 8 {
			data[at+1] = byte(window >> 8)
		}
	}
}

// Signed reads the low bits of code as a two's complement number.
func Signed(code uint64, width int) int64 {
	return int64(code<<(64-width)) >> (64 - width)
}
