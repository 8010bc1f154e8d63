//go:build !amd64 || race

package transfer

func copyNonTemporal(dst, src []byte) { copy(dst, src) }

func copyCold(dst, src []byte, _ bool) { copy(dst, src) }
