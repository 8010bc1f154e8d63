//go:build !race

package transfer

import "golang.org/x/sys/cpu"

// copyPastCache is copy with stores that bypass the caches. dst starts at a multiple of 64.
func copyPastCache(dst, src []byte) {
	const stride = 128
	if bulk := min(len(dst), len(src)) / stride * stride; bulk > 0 && cpu.X86.HasAVX {
		streamBytes(&dst[0], &src[0], bulk)
		dst, src = dst[bulk:], src[bulk:]
	}
	copy(dst, src)
}

//go:noescape
func streamBytes(dst, src *byte, size int)
