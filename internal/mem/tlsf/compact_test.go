package tlsf

import (
	"math/rand/v2"
	"runtime"
	"testing"
)

// A live descriptor keeps its page, whose dead ones must not lead on to the pages of all earlier rounds.
func TestCompactingOftenKeepsNoHistory(t *testing.T) {
	const rounds, pageSize = 2000, 4096
	inUse := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	h, random := new(Heap), rand.New(rand.NewPCG(1, 2))
	h.Release(h.AddRange(Unit, 1<<30, 0).First)
	var live [16]*Block
	before := inUse()
	for range rounds {
		for range 8 {
			at, size := random.IntN(len(live)), (1+random.IntN(100))*Unit
			if live[at] != nil {
				h.Release(live[at])
			}
			live[at] = h.Find(size)
			h.Take(live[at], size)
		}
		h.Compact()
	}
	if grown := inUse() - before; grown > 8*len(live)*pageSize {
		t.Errorf("%d blocks keep %d bytes of descriptors", len(live), grown)
	}
	runtime.KeepAlive(h)
}
