package slab

import (
	"testing"
	"unsafe"
)

func TestItemsHaveTheirOwnLinesAndSlabsTheirOwnPages(t *testing.T) {
	type item struct {
		next *item
		_    [56]byte
	}
	var slabs [2]Slab[item]
	var last *item
	lines, owners := map[uintptr]bool{}, map[uintptr]int{}
	for i := range 500 {
		made := slabs[i%2].New()
		made.next, last = last, made
		addr := uintptr(unsafe.Pointer(made))
		if addr%64 != 0 || lines[addr] {
			t.Fatalf("item %d at %#x straddles two lines or repeats another", i, addr)
		}
		if owner, seen := owners[addr/4096]; seen && owner != i%2 {
			t.Fatalf("item %d at %#x lies in the other slab's page", i, addr)
		}
		lines[addr], owners[addr/4096] = true, i%2
	}
}
