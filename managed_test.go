package gpumem_test

import (
	"bytes"
	"testing"

	"github.com/gpumem/gpumem"
)

func TestManagedMemoryKeepsItsBytesThroughAdviceAndPrefetch(t *testing.T) {
	r := newPair(t)
	for _, strategy := range []gpumem.Strategy{gpumem.Pool, gpumem.Direct} {
		a := r.NewAllocator(gpumem.AllocatorConfig{Kind: gpumem.Managed, Strategy: strategy})
		b, gpu := need(r.Own(a.Alloc(nil, 70100)).Slice(99, 70001))(r), r.Alloc(gpumem.GPU, 70001)
		for _, advice := range []gpumem.Advice{
			gpumem.ReadMostly, gpumem.PreferGPU, gpumem.PreferHost, gpumem.AccessedByGPU, gpumem.AccessedByHost, gpumem.NoAdvice,
		} {
			data, want := need(b.Bytes())(r), bytes.Repeat([]byte{byte(advice) + 1}, b.Len())
			copy(data, want)
			r.OK(b.Advise(advice), b.Prefetch(r.S, gpumem.GPU), gpu.CopyFrom(r.S, b), b.Fill(r.S, 0), b.Prefetch(r.S, gpumem.Host))
			r.Holds(gpu, want)
			r.equal("bytes that the CPU sees cleared", bytes.Count(data, []byte{0}), b.Len())
		}
		empty := r.Own(a.Alloc(nil, 0))
		r.OK(empty.Advise(gpumem.ReadMostly), empty.Prefetch(r.S, gpumem.GPU))
	}
}
