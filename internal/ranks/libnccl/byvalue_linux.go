package libnccl

import "github.com/ebitengine/purego"

// initByValue calls ncclCommInitRankConfig, whose struct argument a plain call cannot pass.
func initByValue(fn, out uintptr, size int, id UniqueID, rank int, config uintptr) uintptr {
	var call func(out uintptr, size int32, id UniqueID, rank int32, config uintptr) int32
	purego.RegisterFunc(&call, fn)
	return uintptr(call(out, int32(size), id, int32(rank), config))
}
