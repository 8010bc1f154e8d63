package core

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestAShortageReadsOnlyTheShardsThatHoldMemory(t *testing.T) {
	d := openHost(t, 0)
	a := must.Get(d.NewAllocator(Config{}))
	expect := func(inUse, active int) {
		t.Helper()
		if got := a.awakeInUse(); got != inUse || got != a.usage().InUse || len(a.active) != active {
			t.Fatalf("%d bytes in %d shards, want %d in %d", got, len(a.active), inUse, active)
		}
	}
	streams := make([]*Stream, 40)
	for i := range streams {
		streams[i] = must.Get(d.NewStream(0))
		must.Pass(t, allocate(t, a, streams[i], 256).Free())
	}
	allocate(t, a, streams[0], page)
	moved := must.Get(allocate(t, a, streams[1], 256).Resize(streams[1], page)) // It leaves its shard with no lease.
	must.Pass(t, streams[1].Sync(t.Context()))
	must.Get(a.Trim(t.Context(), 0))
	expect(2*page, 1)
	if streams[2].shardOf(a).warm != nil { // The pool may give it a lease during another stream's request.
		t.Fatal("a shard that is not active can allocate unseen")
	}

	must.Pass(t, allocate(t, a, streams[2], 256).Free())
	expect(2*page, 2)
	warm := a.AllocWarm(streams[2], 512)
	defer warm.Free()
	must.Pass(t, errors.Join(moved.Free(), streams[2].Close()))
	expect(page+512, 1)
}
