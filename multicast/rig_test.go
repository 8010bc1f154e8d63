package multicast

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// nearWrap starts the counters just short of a value.
func nearWrap(at uint32) Option { return func(r *request) { r.firstCount = at - 3 } }

// multicastRank adds multicast memory to one rank's rig.
type multicastRank struct{ testranks.Member }

func newMulticastRank(t *testing.T, r *testranks.Rank, dev *gpumem.Device) *multicastRank {
	return &multicastRank{r.On(t, dev)}
}

// play runs fn as each rank, on the device under test.
func play(t *testing.T, cfg testranks.Config, fn func(*multicastRank)) {
	t.Helper()
	testdev.NeedLinux(t, "memory that ranks share")
	cfg.Timeout = cmp.Or(cfg.Timeout, 15*time.Second)
	testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) { fn(newMulticastRank(t, r, testdev.Open(t))) })
}

func (p *multicastRank) alloc(size int, opts ...Option) *Memory {
	p.Helper()
	m, err := Alloc(p.Ctx, p.Group, p.Dev, size, opts...)
	p.OK(err)
	return m
}

func (p *multicastRank) holds(what string, b gpumem.Buffer, want []byte) {
	p.Helper()
	if err := testkit.Compare(p.Read(b), want); err != nil {
		p.Fatalf("%s: %v", what, err)
	}
}

// noise is the same on every rank that asks for it.
func noise(rank, size int) []byte { return testkit.Noise(size, size<<8|rank) }

// sumOnce sums a few elements, and returns a wrong result as an error.
func (p *multicastRank) sumOnce(m *Memory) error {
	local, err := m.Local()
	if err != nil {
		return err
	}
	x, values := must.Get(TensorAt(local, dtype.Float32, 1, 200)), slices.Repeat([]float32{float32(p.Me + 1)}, 200)
	if err := gpumem.Upload(p.Ctx, p.S, x, values); err != nil {
		return err
	}
	if err := m.AllReduce(p.S, x); err != nil {
		return err
	}
	if err := gpumem.Download(p.Ctx, p.S, values, x); err != nil {
		return err
	}
	if want := float32(p.Size() * (p.Size() + 1) / 2); slices.Min(values) != want || slices.Max(values) != want {
		p.Errorf("a wrong sum passed as right: %v", values)
		return fmt.Errorf("the sum is not %v", want)
	}
	return nil
}

// leakCheck returns a check that the process is back to its present goroutines, descriptors and shared mappings.
func leakCheck(t *testing.T) func() {
	count := func() [3]int {
		open, _ := os.ReadDir("/proc/self/fd")
		maps, _ := os.ReadFile("/proc/self/maps")
		return [3]int{runtime.NumGoroutine(), len(open), bytes.Count(maps, []byte("memfd:gpumem-s"))}
	}
	before := count()
	return func() {
		t.Helper()
		for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(time.Millisecond) {
			now := count()
			if now[0] <= before[0] && now[1] <= before[1] && now[2] <= before[2] {
				return
			}
			if time.Now().After(deadline) {
				t.Fatalf("goroutines, descriptors and mappings went from %v to %v", before, now)
			}
		}
	}
}
