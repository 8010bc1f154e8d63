package gpumemtest_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func allAre(data []byte, want byte) bool { return bytes.Count(data, []byte{want}) == len(data) }

func (r *checked) wantAll(what string, data []byte, want byte) {
	if r.Helper(); !allAre(data, want) {
		r.Fatalf("%s: not all %#x: % x ...", what, want, data[:min(len(data), 8)])
	}
}

func (r *checked) bytes(b gpumem.Buffer) []byte {
	data, err := b.Bytes()
	r.OK(err)
	return data
}

var configs = []gpumem.AllocatorConfig{
	{Name: "pages"},
	{Name: "chunks", ChunkSize: 2 << 20},
	{Name: "driver", Strategy: gpumem.DriverPool},
	{Name: "direct", Strategy: gpumem.Direct},
	{Name: "host", Kind: gpumem.Host},
	{Name: "pinned", Kind: gpumem.Pinned},
	{Name: "managed", Kind: gpumem.Managed},
}

func TestUninitialisedMemoryIsPoison(t *testing.T) {
	onHost(t)
	for _, cfg := range configs {
		t.Run(cfg.Name, func(t *testing.T) {
			r := newChecked(t)
			pool := r.NewAllocator(cfg)
			x := r.Own(pool.Alloc(r.a, size))
			r.wantAll("new", r.On(r.b).Read(x), gpumemtest.Poison)

			resume := gpumemtest.Stall(t, r.a)
			r.OK(errors.Join(x.Fill(r.a, 1), x.Free()))
			x = r.Own(pool.Alloc(r.a, 1000))
			resume()
			r.wantAll("reused", r.On(r.b).Read(x), gpumemtest.Poison)

			r.OK(x.Fill(r.a, 2))
			grown := r.On(r.b).Read(r.Own(x.Resize(r.b, 5000)))
			r.wantAll("kept", grown[:1000], 2)
			r.wantAll("added", grown[1000:], gpumemtest.Poison)
			r.wantAll("zeros", r.Read(r.Own(pool.Alloc(r.a, size, gpumem.WithZeros()))), 0)
		})
	}
}

func TestStaleBytesArePoison(t *testing.T) {
	onHost(t)
	r := newChecked(t)
	x := r.Alloc(gpumem.Host, size)
	stale := r.bytes(x)
	clear(stale)
	release, err := x.Hold()
	r.OK(errors.Join(err, x.Free()))
	r.wantAll("held", stale, 0)
	release()
	r.wantAll("freed", stale, gpumemtest.Poison)
}

func TestPoisonFollowsEveryStreamAndBlocksNone(t *testing.T) {
	onHost(t)
	for name, end := range map[string]func(r *checked, x gpumem.Buffer){
		"open":      func(r *checked, x gpumem.Buffer) { r.OK(x.Free()) },
		"closed":    func(r *checked, x gpumem.Buffer) { r.OK(errors.Join(r.b.Close(), x.Free())) },
		"capturing": func(r *checked, x gpumem.Buffer) { r.capture(r.b, x.Free) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newChecked(t)
			pool := r.NewAllocator(gpumem.AllocatorConfig{Kind: gpumem.Pinned})
			x, copied := r.Own(pool.Alloc(nil, size)), r.alloc(size)
			r.Own(pool.Alloc(nil, size)) // keeps the chunk
			stale := r.bytes(x)
			clear(stale)
			resumeA, resumeB := gpumemtest.Stall(t, r.a), gpumemtest.Stall(t, r.b)
			r.OK(errors.Join(r.a.Run(nothing, x.AsReadOnly()), copied.CopyFrom(r.b, x)))
			r.OK(r.c.Wait(r.record(r.b)))
			end(r, x)
			resumeA()
			r.OK(r.a.Sync(r.Ctx))
			r.wantAll("with a copy still queued", stale, 0)
			resumeB()
			r.wantAll("the copy", r.On(r.c).Read(copied), 0)
			_, err := pool.Trim(r.Ctx, 0)
			r.OK(err)
			r.wantAll("afterwards", stale, gpumemtest.Poison)
		})
	}
}

func TestPoisonKeepsReuseInStreamOrder(t *testing.T) {
	onHost(t)
	r := newChecked(t)
	x := r.alloc(size)
	gpumemtest.Stall(t, r.a)
	before, err := x.Ptr(r.a)
	r.OK(err)
	reuse := func() error {
		r.OK(x.Free())
		x = r.alloc(size)
		if after, err := x.Ptr(r.a); err != nil || after != before {
			t.Errorf("the address went from %#x to %#x (%v)", before, after, err)
		}
		return nil
	}
	r.OK(reuse())
	r.capture(r.a, func() (err error) {
		r.OK(x.Free())
		x = r.alloc(size)
		if before, err = x.Ptr(r.a); err != nil {
			return err
		}
		return reuse()
	})
}

func TestFreeWhileAsleep(t *testing.T) {
	onHost(t)
	testdev.NeedLinux(t, "pools of pages")
	r := newChecked(t)
	pool, x, y := r.Dev.Allocator(gpumem.GPU), r.alloc(size), r.alloc(size)
	r.OK(errors.Join(x.Fill(r.a, 1), y.Fill(r.a, 2), pool.Sleep(r.Ctx), x.Free(), pool.Wake(r.Ctx)))
	r.wantAll("the neighbour", r.On(r.b).Read(y), 2)
}

// Each goroutine has its own streams and shares the pools, so neither a race nor poison may show.
func TestReuseAcrossStreamsIsClean(t *testing.T) {
	onHost(t)
	r := newChecked(t)
	var pools []*gpumem.Allocator
	for _, cfg := range configs {
		pools = append(pools, r.NewAllocator(cfg))
	}
	var wg sync.WaitGroup
	for seed := range uint64(4) {
		streams, e := []*gpumem.Stream{r.NewStream(), r.NewStream()}, r.record(r.a)
		wg.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for round := range 1000 {
				writer, reader := streams[random.IntN(2)], streams[random.IntN(2)]
				x, err := pools[random.IntN(len(pools))].Alloc(streams[random.IntN(2)], 1+random.IntN(20000))
				if value := byte(round % 200); err == nil && random.IntN(4) > 0 {
					err = errors.Join(x.Fill(writer, value), writer.Record(e), reader.Wait(e), reader.Run(func(data [][]byte) error {
						if !allAre(data[0], value) {
							return fmt.Errorf("round %d has lost its bytes", round)
						}
						return nil
					}, x))
				}
				if err := errors.Join(err, x.Free()); err != nil {
					t.Error(err)
					return
				}
			}
			if err := errors.Join(streams[0].Sync(r.Ctx), streams[1].Sync(r.Ctx)); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
}
