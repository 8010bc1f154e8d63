package gpumemtest_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
)

func (r *checked) resident() int {
	text, err := os.ReadFile("/proc/self/statm")
	r.OK(err)
	var total, pages int
	_, err = fmt.Sscan(string(text), &total, &pages)
	r.OK(err)
	return pages * os.Getpagesize()
}

func TestHugeBuffersStaySparse(t *testing.T) {
	onHost(t)
	const huge = 4 << 30
	r := newChecked(t, gpumem.WithHostCapacity(2*huge))
	before := r.resident()
	x := r.alloc(huge)
	r.OK(r.View(x, huge/2, size).Fill(r.a, 1))
	r.OK(x.Free())
	x = r.alloc(huge)
	r.wantAll("the start", r.Read(r.View(x, 0, size)), gpumemtest.Poison)
	r.wantAll("the end", r.Read(r.View(x, huge-size, size)), gpumemtest.Poison)
	if gpumemtest.KnowsResidency() {
		r.wantAll("what was touched", r.Read(r.View(x, huge/2, size)), gpumemtest.Poison)
	}
	if grown := r.resident() - before; grown > huge/64 {
		t.Errorf("%d bytes have become resident", grown)
	}
}
