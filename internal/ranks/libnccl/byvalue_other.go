//go:build !linux

package libnccl

func initByValue(_, _ uintptr, _ int, _ UniqueID, _ int, _ uintptr) uintptr {
	panic("libnccl: call without a library")
}
