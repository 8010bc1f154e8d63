//go:build linux

package userbuf_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/userbuf"
)

func TestClosingOnePoolLeavesAnother(t *testing.T) {
	check := func(g *poolRank) {
		closed, kept := g.pool(userbuf.Config{BufferSize: 256}), g.pool(userbuf.Config{BufferSize: 256})
		x, y := g.acquire(closed, g.S, 16, 0), g.acquire(kept, g.S, 16, 0)
		g.sum(closed, x, 1)
		g.sum(kept, y, 2)
		g.OK(errors.Join(x.Free(), closed.Close(g.Ctx), closed.Close(g.Ctx)))
		runtime.GC()
		g.expect(g.S, y, g.summed(2))
		g.sum(kept, y, 3)
		g.OK(errors.Join(y.Free(), kept.Close(g.Ctx)))
	}
	t.Run("multicast", func(t *testing.T) { onHost(t, 2, check) })
	t.Run("nccl", func(t *testing.T) {
		library, start := standIns(t)
		testranks.Run(t, testranks.Config{Size: 2}, func(t *testing.T, r *testranks.Rank) {
			g := start(t, r)
			g.connect(library.Path)
			check(g)
		})
	})
}
