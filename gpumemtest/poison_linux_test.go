package gpumemtest_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
)

func (r *rig) resident() int {
	text, err := os.ReadFile("/proc/self/statm")
	r.ok(err)
	var total, pages int
	_, err = fmt.Sscan(string(text), &total, &pages)
	r.ok(err)
	return pages * os.Getpagesize()
}

func TestHugeBuffersStaySparse(t *testing.T) {
	onHost(t)
	const huge = 4 << 30
	r := newRig(t, gpumem.WithHostCapacity(2*huge))
	before := r.resident()
	x := r.alloc(huge)
	r.ok(r.view(x, huge/2, size).Fill(r.a, 1))
	r.ok(x.Free())
	x = r.alloc(huge)
	r.wantAll("the start", r.download(r.a, r.view(x, 0, size)), gpumemtest.Poison)
	r.wantAll("the end", r.download(r.a, r.view(x, huge-size, size)), gpumemtest.Poison)
	if gpumemtest.KnowsResidency() {
		r.wantAll("what was touched", r.download(r.a, r.view(x, huge/2, size)), gpumemtest.Poison)
	}
	if grown := r.resident() - before; grown > huge/64 {
		t.Errorf("%d bytes have become resident", grown)
	}
}
