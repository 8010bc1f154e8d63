package dlpack

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// gpumemtest fails the test if it takes a read for a race with the fill before it.
func TestTheRaceCheckSeesAHandOver(t *testing.T) {
	t.Setenv("GPUMEM_DEVICE", "host")
	dev := gpumemtest.Open(t)
	r := exchange{testdev.RigOn(t, dev)}
	for name, consumer := range r.consumers() {
		x := r.tensor(gpumem.GPU, 1)
		readAfterFill := func(value int32, export Stream, opts ...ImportOption) {
			r.OK(gpumem.Fill(r.S, x, value))
			y := must.Get(Import(consumer, must.Get(Export(r.Ctx, r.S, x, WithConsumerStream(export))), opts...))
			if got := r.read(consumer, x); got[0] != value {
				t.Errorf("stream %d read %v, want %d", name, got, value)
			}
			r.OK(y.Free())
		}
		readAfterFill(2, name)
		readAfterFill(3, NoSync, WithProducerStream(StreamOf(r.S)))
		r.OK(errors.Join(x.Free(), r.S.Sync(r.Ctx)))
		testkit.Eventually(r, "the exports have ended", func() bool { return dev.Stats().Kinds[gpumem.GPU].InUse == 0 })
	}
}
