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
)

func allAre(data []byte, want byte) bool { return bytes.Count(data, []byte{want}) == len(data) }

func (r *rig) wantAll(what string, data []byte, want byte) {
	if r.Helper(); !allAre(data, want) {
		r.Fatalf("%s: not all %#x: % x ...", what, want, data[:min(len(data), 8)])
	}
}

func (r *rig) bytes(b gpumem.Buffer) []byte {
	data, err := b.Bytes()
	r.ok(err)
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
			r := newRig(t)
			pool := r.allocator(cfg)
			x := r.own(pool.Alloc(r.a, size))
			r.wantAll("new", r.download(r.b, x), gpumemtest.Poison)

			resume := gpumemtest.Stall(t, r.a)
			r.ok(errors.Join(x.Fill(r.a, 1), x.Free()))
			x = r.own(pool.Alloc(r.a, 1000))
			resume()
			r.wantAll("reused", r.download(r.b, x), gpumemtest.Poison)

			r.ok(x.Fill(r.a, 2))
			grown := r.download(r.b, r.own(x.Resize(r.b, 5000)))
			r.wantAll("kept", grown[:1000], 2)
			r.wantAll("added", grown[1000:], gpumemtest.Poison)
			r.wantAll("zeros", r.download(r.a, r.own(pool.Alloc(r.a, size, gpumem.WithZeros()))), 0)
		})
	}
}

func TestStaleBytesArePoison(t *testing.T) {
	onHost(t)
	r := newRig(t)
	x := r.allocKind(gpumem.Host, size)
	stale := r.bytes(x)
	clear(stale)
	release, err := x.Hold()
	r.ok(errors.Join(err, x.Free()))
	r.wantAll("held", stale, 0)
	release()
	r.wantAll("freed", stale, gpumemtest.Poison)
}

func TestPoisonFollowsEveryStreamAndBlocksNone(t *testing.T) {
	onHost(t)
	for name, end := range map[string]func(r *rig, x gpumem.Buffer){
		"open":      func(r *rig, x gpumem.Buffer) { r.ok(x.Free()) },
		"closed":    func(r *rig, x gpumem.Buffer) { r.ok(errors.Join(r.b.Close(), x.Free())) },
		"capturing": func(r *rig, x gpumem.Buffer) { r.capture(r.b, x.Free) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			pool := r.allocator(gpumem.AllocatorConfig{Kind: gpumem.Pinned})
			x, copied := r.own(pool.Alloc(nil, size)), r.alloc(size)
			r.own(pool.Alloc(nil, size)) // keeps the chunk
			stale := r.bytes(x)
			clear(stale)
			resumeA, resumeB := gpumemtest.Stall(t, r.a), gpumemtest.Stall(t, r.b)
			r.ok(errors.Join(r.a.Run(nothing, x.AsReadOnly()), copied.CopyFrom(r.b, x)))
			r.ok(r.c.Wait(r.record(r.b)))
			end(r, x)
			resumeA()
			r.ok(r.a.Sync(r.ctx))
			r.wantAll("with a copy still queued", stale, 0)
			resumeB()
			r.wantAll("the copy", r.download(r.c, copied), 0)
			_, err := pool.Trim(r.ctx, 0)
			r.ok(err)
			r.wantAll("afterwards", stale, gpumemtest.Poison)
		})
	}
}

func TestPoisonKeepsReuseInStreamOrder(t *testing.T) {
	onHost(t)
	r := newRig(t)
	x := r.alloc(size)
	gpumemtest.Stall(t, r.a)
	before, err := x.Ptr(r.a)
	r.ok(err)
	reuse := func() error {
		r.ok(x.Free())
		x = r.alloc(size)
		if after, err := x.Ptr(r.a); err != nil || after != before {
			t.Errorf("the address went from %#x to %#x (%v)", before, after, err)
		}
		return nil
	}
	r.ok(reuse())
	r.capture(r.a, reuse)
}

func TestFreeWhileAsleep(t *testing.T) {
	onHost(t)
	needPages(t)
	r := newRig(t)
	pool, x, y := r.dev.Allocator(gpumem.GPU), r.alloc(size), r.alloc(size)
	r.ok(errors.Join(x.Fill(r.a, 1), y.Fill(r.a, 2), pool.Sleep(r.ctx), x.Free(), pool.Wake(r.ctx)))
	r.wantAll("the neighbour", r.download(r.b, y), 2)
}

// Each goroutine has its own streams and shares the pools, so neither a race nor poison may show.
func TestReuseAcrossStreamsIsClean(t *testing.T) {
	onHost(t)
	r := newRig(t)
	var pools []*gpumem.Allocator
	for _, cfg := range configs {
		pools = append(pools, r.allocator(cfg))
	}
	var wg sync.WaitGroup
	for seed := range uint64(4) {
		streams, e := []*gpumem.Stream{r.stream(), r.stream()}, r.record(r.a)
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
			if err := errors.Join(streams[0].Sync(r.ctx), streams[1].Sync(r.ctx)); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
}
