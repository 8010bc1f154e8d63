package multicast

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

var onGPU = strings.HasPrefix(os.Getenv("GPUMEM_DEVICE"), "cuda")

// nearWrap starts the counters just short of a value.
func nearWrap(at uint32) Option { return func(r *request) { r.firstCount = at - 3 } }

// player is one rank of a test.
type player struct {
	*testranks.Rank
	t   *testing.T
	me  int
	dev *gpumem.Device
	s   *gpumem.Stream
}

func newPlayer(t *testing.T, r *testranks.Rank, dev *gpumem.Device) *player {
	return &player{r, t, r.Rank(), dev, testdev.NewStream(t, dev)}
}

// play runs fn as each rank, on the device under test.
func play(t *testing.T, cfg testranks.Config, fn func(*player)) {
	t.Helper()
	testdev.NeedLinux(t, "memory that ranks share")
	cfg.Timeout = 15 * time.Second
	testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) { fn(newPlayer(t, r, testdev.Open(t))) })
}

func (p *player) ok(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatal(err)
	}
}

// fails wants an error that wraps target, if there is one, and has all the words.
func (p *player) fails(err, target error, words ...string) {
	p.t.Helper()
	if err == nil || target != nil && !errors.Is(err, target) ||
		slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) }) {
		p.t.Fatalf("got %v; want an error that wraps %v and says %q", err, target, words)
	}
}

func (p *player) alloc(size int, opts ...Option) *Memory {
	p.t.Helper()
	m, err := Alloc(p.Ctx, p.Group, p.dev, size, opts...)
	p.ok(err)
	return m
}

func asBytes(b gpumem.Buffer) gpumem.Tensor {
	return must.Get(gpumem.AsTensor(b, dtype.Uint8, b.Len()))
}

func (p *player) write(b gpumem.Buffer, data []byte) {
	p.t.Helper()
	p.ok(gpumem.Upload(p.Ctx, p.s, asBytes(b), data))
}

func (p *player) read(b gpumem.Buffer) []byte {
	p.t.Helper()
	data := make([]byte, b.Len())
	p.ok(gpumem.Download(p.Ctx, p.s, data, asBytes(b)))
	return data
}

func (p *player) holds(what string, b gpumem.Buffer, want []byte) {
	p.t.Helper()
	if got := p.read(b); !bytes.Equal(got, want) {
		i := 0
		for i < min(len(got), len(want)) && got[i] == want[i] {
			i++
		}
		p.t.Fatalf("%s: %d bytes, wanting %d, differ from byte %d on", what, len(got), len(want), i)
	}
}

// noise is the same on every rank that asks for it.
func noise(rank, size int) []byte { return testkit.Noise(size, size<<8|rank) }

// sumOnce sums a few elements, and returns a wrong result as an error.
func (p *player) sumOnce(m *Memory) error {
	local, err := m.Local()
	if err != nil {
		return err
	}
	x, values := must.Get(TensorAt(local, dtype.Float32, 1, 200)), slices.Repeat([]float32{float32(p.me + 1)}, 200)
	if err := gpumem.Upload(p.Ctx, p.s, x, values); err != nil {
		return err
	}
	if err := m.AllReduce(p.s, x); err != nil {
		return err
	}
	if err := gpumem.Download(p.Ctx, p.s, values, x); err != nil {
		return err
	}
	if want := float32(p.Size() * (p.Size() + 1) / 2); slices.Min(values) != want || slices.Max(values) != want {
		p.t.Errorf("a wrong sum passed as right: %v", values)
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
