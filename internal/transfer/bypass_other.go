//go:build !amd64 || race

package transfer

func copyPastCache(dst, src []byte) { copy(dst, src) }
