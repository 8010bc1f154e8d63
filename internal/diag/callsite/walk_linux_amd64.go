package callsite

// walk fills stack with up to room return addresses by following frame pointers, and returns how many it found. It reads
// the bounds of the goroutine's stack in order to stop where C has called Go, since C need not keep frame pointers.
//
// runtime.Callers is too slow for a profiler. BenchmarkCapture, 20 calls deep, takes 0.18 us this way and 2.0 us that
// way. In "go run ./bench --device host observe" on bert_serve, a sampled profile takes 72 ns an event against 127,
// where the target is about 100, and a profile of every allocation 380 against 2,100 (medians of 5, AMD EPYC).
//
//go:noescape
func walk(stack *[maxFrames]uintptr, room int) int
