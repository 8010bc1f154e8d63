package engine

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestByStartIsAMap(t *testing.T) {
	var table byStart
	model, random := map[uintptr]*block{}, rand.New(rand.NewPCG(1, 2))
	for step := range 400_000 {
		addr, filling := uintptr(random.IntN(20_000)+1)<<(8+13*(step%2)), step < 100_000
		if table.get(addr) != model[addr] {
			t.Fatalf("step %d: %#x has the wrong block", step, addr)
		}
		if filling && step%5 != 0 {
			model[addr] = &block{Block: Block{Addr: addr}}
			table.put(model[addr])
			continue
		}
		if table.take(addr) != model[addr] {
			t.Fatalf("step %d: %#x gave up the wrong block", step, addr)
		}
		delete(model, addr)
	}
	if left := len(slices.Collect(table.all)); left != len(model) || len(table.slots) > 4096 {
		t.Errorf("%d blocks are left in %d slots, want %d in few", left, len(table.slots), len(model))
	}
}
