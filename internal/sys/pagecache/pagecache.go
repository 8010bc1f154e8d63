// Package pagecache asks what the system has cached of a file, and reads around that cache.
package pagecache

import "unsafe"

// Block divides the offset, size and address of a direct read. It suits disks with sectors of 512 bytes and of 4 KiB.
const Block = 4096

// AlignedBytes returns memory for direct reads.
func AlignedBytes(size int) []byte {
	data := make([]byte, size+Block-1)
	return data[-uintptr(unsafe.Pointer(&data[0]))%Block:][:size]
}
