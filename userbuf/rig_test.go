//go:build linux

package userbuf_test

import (
	"fmt"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/userbuf"
)

// poolRank adds to one rank's rig what its pools communicate through.
type poolRank struct {
	testranks.Member
	comm *nccl.Comm // nil for the multicast back end
}

func newPoolRank(t *testing.T, r *testranks.Rank, dev *gpumem.Device) *poolRank {
	return &poolRank{Member: r.On(t, dev)}
}

// onHost runs goroutine ranks on the host device, for what does not depend on the device.
func onHost(t *testing.T, size int, fn func(*poolRank)) {
	testranks.Run(t, testranks.Config{Size: size}, func(t *testing.T, r *testranks.Rank) {
		fn(newPoolRank(t, r, testdev.OpenNamed(t, "host", testdev.Options{})))
	})
}

func errOf[T any](_ T, err error) error { return err }

func (g *poolRank) pool(cfg userbuf.Config) *userbuf.Pool {
	g.Helper()
	cfg.Comm = g.comm
	p, err := userbuf.New(g.Ctx, g.Group, g.Dev, cfg)
	g.OK(err)
	return p
}

// acquire takes float32s, and checks which slot they are in.
func (g *poolRank) acquire(p *userbuf.Pool, s *gpumem.Stream, count, wantSlot int) gpumem.Tensor {
	g.Helper()
	x, err := p.AcquireTensor(g.Ctx, s, dtype.Float32, count)
	g.OK(err)
	if slot, found := p.Find(g.addr(x)); !found || slot.Index != wantSlot || slot.Ptr != g.addr(x) {
		g.Fatalf("got %+v, %v; want slot %d", slot, found, wantSlot)
	}
	return x
}

func (g *poolRank) addr(x gpumem.Tensor) uintptr { g.Helper(); return g.Addr(x.Buffer()) }

func (g *poolRank) encode(x gpumem.Tensor, value func(i int) int) []byte {
	values := make([]float32, x.Len())
	for i := range values {
		values[i] = float32(value(i))
	}
	data := make([]byte, x.Buffer().Len())
	g.OK(dtype.Encode(data, x.DType(), values))
	return data
}

func (g *poolRank) expect(s *gpumem.Stream, x gpumem.Tensor, value func(i int) int) {
	g.Helper()
	g.On(s).Holds(x.Buffer(), g.encode(x, value))
}

func all(value int) func(int) int { return func(int) int { return value } }

// sum reduces values that are exact in every type.
func (g *poolRank) sum(p *userbuf.Pool, x gpumem.Tensor, seed int) {
	g.Helper()
	g.OK(gpumem.Upload(g.Ctx, g.S, x, g.encode(x, func(i int) int { return (i + seed) % 23 * (g.Me + 1) })))
	g.OK(p.AllReduce(g.Ctx, g.S, x))
	g.expect(g.S, x, g.summed(seed))
}

func (g *poolRank) summed(seed int) func(int) int {
	return func(i int) int { return (i + seed) % 23 * g.N * (g.N + 1) / 2 }
}

func eachSize(t *testing.T, fn func(t *testing.T, size int)) {
	for size := 1; size <= 4; size++ {
		t.Run(fmt.Sprint(size), func(t *testing.T) { fn(t, size) })
	}
}
