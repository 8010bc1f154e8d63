package observe_test

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestProfileCountsTheBuffersOfACapture(t *testing.T) {
	r := newWorkload(t)
	p := r.profile(1)
	counts := func(inUse int64) {
		t.Helper()
		var got [2]int64
		for _, site := range p.Sites() {
			got[0], got[1] = got[0]+site.InUseBytes, got[1]+site.AllocBytes
		}
		if want := [2]int64{inUse, 7 * kib}; got != want { // The input counts again as it moves.
			t.Errorf("the bytes in use and allocated are %v, want %v", got, want)
		}
	}
	var in, result gpumem.Buffer
	g := must.Get(r.S.Capture(func() error {
		for range 4 {
			b := r.serveRequest(kib)
			r.OK(b.Fill(r.S, 1), b.Free())
		}
		in, result = r.loadWeights(kib), r.serveRequest(kib)
		return result.CopyFrom(r.S, in)
	}))
	counts(2 * kib)
	r.OK(errors.Join(g.Launch(r.S), in.Free(), result.Free(), g.Close()))
	counts(0)
}
