package gpumem_test

import (
	"bytes"
	"testing"

	"github.com/gpumem/gpumem"
)

func TestManagedMemoryKeepsItsBytesThroughAdviceAndPrefetch(t *testing.T) {
	r := newRig(t)
	for _, strategy := range []gpumem.Strategy{gpumem.Pool, gpumem.Direct} {
		a := r.allocator(gpumem.AllocatorConfig{Kind: gpumem.Managed, Strategy: strategy})
		b, gpu := need(r.own(a.Alloc(nil, 70100)).Slice(99, 70001))(r), r.alloc(gpumem.GPU, 70001)
		for _, advice := range []gpumem.Advice{
			gpumem.ReadMostly, gpumem.PreferGPU, gpumem.PreferHost, gpumem.AccessedByGPU, gpumem.AccessedByHost, gpumem.NoAdvice,
		} {
			data, want := need(b.Bytes())(r), bytes.Repeat([]byte{byte(advice) + 1}, b.Len())
			copy(data, want)
			r.ok(b.Advise(advice), b.Prefetch(r.s, gpumem.GPU), gpu.CopyFrom(r.s, b), b.Fill(r.s, 0), b.Prefetch(r.s, gpumem.Host))
			r.holds(gpu, want)
			r.equal("bytes that the CPU sees cleared", bytes.Count(data, []byte{0}), b.Len())
		}
		empty := r.own(a.Alloc(nil, 0))
		r.ok(empty.Advise(gpumem.ReadMostly), empty.Prefetch(r.s, gpumem.GPU))
	}
}
