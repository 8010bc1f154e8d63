package gpumem_test

import (
	"bytes"
	"context"
	"errors"
	"math"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func TestBadArgumentsAreNamedAndChangeNothing(t *testing.T) {
	r := newPair(t)
	x, ints := r.Tensor(gpumem.GPU, dtype.Float32, 4, 4), r.Tensor(gpumem.Host, dtype.Int32, 4, 4)
	flat, managed := r.Tensor(gpumem.GPU, dtype.Float32, 15), r.Alloc(gpumem.Managed, 8)
	b, ctx, s, pool := x.Buffer(), r.Ctx, r.S, r.Dev.Allocator(gpumem.GPU)
	want, before := r.scribble(b), r.Dev.Stats().Kinds
	var noContext context.Context

	r.refused(errorOf(s.Alloc(-1)), "the size -1 is negative")
	r.refused(errorOf(s.Alloc(math.MinInt)), "is negative")
	r.refused(errorOf(s.Alloc(math.MaxInt)), "above the greatest")
	r.refused(errorOf(b.Resize(s, -1)), "the size -1 is negative")
	r.refused(errorOf(b.Resize(s, math.MaxInt-255)), "above the greatest")
	r.refused(errorOf(b.Slice(-1, 1)), "the offset -1 is negative")
	r.refused(errorOf(b.Slice(1, -1)), "the size -1 is negative")
	r.refused(errorOf(b.Slice(65, 0)), "past the end of a buffer of 64")
	r.refused(errorOf(b.Slice(1, math.MaxInt)), "past the end")
	r.refused(errorOf(b.Slice(math.MaxInt, math.MaxInt)), "past the end")
	r.refused(errorOf(b.Bytes()), gpumem.ErrNotHostVisible)
	r.refused(b.CopyFrom(s, managed), "the source has 8 bytes and the destination 64")

	for cause, dims := range map[string][]int{
		"(-2, -2) has a negative dimension": {-2, -2},
		"overflows":                         {1 << 32, 1 << 32},
		"too large":                         {0, math.MaxInt, 2},
		"9 dimensions; the most is 8":       {1, 1, 1, 1, 1, 1, 1, 1, 1},
	} {
		r.refused(errorOf(s.NewTensor(dtype.Float32, dims...)), cause)
		r.refused(errorOf(gpumem.AsTensor(b, dtype.Float32, dims...)), cause)
		r.refused(errorOf(x.Resize(s, dims...)), cause)
	}
	r.refused(errorOf(s.NewTensor(dtype.Float64, 1<<46)), "above the greatest")
	r.refused(errorOf(s.NewTensor(0, 1)), "not an element type")
	r.refused(errorOf(gpumem.AsTensor(b, 200, 1)), "not an element type")
	r.refused(errorOf(gpumem.AsTensor(b, dtype.Float32, 17)), "needs 68 bytes, and the buffer has 64")
	r.refused(errorOf(gpumem.AsTensor(need(b.Slice(2, 8))(r), dtype.Float32, 2)), "not aligned for float32")

	r.refused(gpumem.Upload(ctx, s, x, make([]int32, 16)), "holds float32, not int32")
	r.refused(gpumem.Upload(ctx, s, x, make([]float32, 15)), "length 15", "needs 16")
	r.refused(gpumem.Download(ctx, s, make([]byte, 16), x), "length 16", "needs 64")
	r.refused(gpumem.Fill(s, x, 1.0), "holds float32, not float64")
	r.refused(errorOf(gpumem.Values[uint32](ints)), "holds int32, not uint32")
	r.refused(errorOf(gpumem.Values[float32](x)), gpumem.ErrNotHostVisible)
	r.refused(x.CopyFrom(s, ints), "the source holds int32 and the destination float32")
	r.refused(x.CopyFrom(s, flat), "(15) has 15 elements", "(4, 4) has 16")
	r.refused(x.CopyBlock(s, ints, gpumem.Block{}), "does not convert")
	r.refused(x.CopyBlock(s, flat, gpumem.Block{}), "differ in more than dimension 0")
	r.refused(x.CopyBlock(s, x, gpumem.Block{Dim: 2}), "no dimension 2")
	r.refused(x.CopyBlock(s, x, gpumem.Block{DstStart: 3, Count: 2}), "destination: 2 from index 3")
	r.refused(x.CopyBlock(s, x, gpumem.Block{SrcStart: -1}), "source: 0 from index -1")
	r.refused(x.CopyBlock(s, x, gpumem.Block{DstStart: 1, Count: math.MaxInt}), "outside a dimension of 4")

	r.refused(b.Prefetch(s, gpumem.GPU), "gpu memory, not managed")
	r.refused(ints.Buffer().Advise(gpumem.ReadMostly), "host memory, not managed")
	r.refused(managed.Prefetch(s, gpumem.Pinned), "not to pinned")
	r.refused(managed.Advise(99), "99 is not a kind of advice")

	r.refused(errorOf(r.Dev.Wrap(r.Ptr(b), -1)), "negative")
	r.refused(errorOf(r.Dev.Wrap(^uintptr(7), 16)), "overflows")
	r.refused(errorOf(r.Dev.Wrap(r.Ptr(b), 8, gpumem.WithKind(9))), "not a kind of memory")
	r.refused(errorOf(r.Dev.Wrap(r.Ptr(b), 1<<45)), "the size is too large")
	if runtime.GOOS == "linux" {
		r.refused(errorOf(r.Dev.Wrap(4096, 8)), "not all memory of this process")
	}

	r.refused(s.Run(nil), "the function is nil")
	r.refused(r.Dev.Do(nil), "the function is nil")
	r.refused(errorOf(r.Dev.AdoptStream(s.Handle(), gpumem.WithPriority(-1))), "keeps its priority")
	r.refused(errorOf(r.Dev.AdoptStream(0, gpumem.WithOwnership())), "cannot be owned")
	r.refused(errorOf(r.Dev.AdoptStream(2)), "per-thread")
	r.refused(r.Dev.Require("teleport"), errors.ErrUnsupported, "teleport", "no such feature")
	r.refused(errorOf(pool.Trim(ctx, -1)), "negative")
	r.refused(r.Dev.Allocator(gpumem.Host).SetChunkSize(-1), "negative")
	r.refused(pool.Close(), "closes with its device")
	for _, err := range []error{
		s.Sync(noContext), need(r.Dev.NewEvent())(r).Sync(noContext), errorOf(pool.Trim(noContext, 0)), errorOf(x.Text(noContext, s)),
		gpumem.Upload(noContext, s, x, make([]float32, 16)), gpumem.Download(noContext, s, make([]float32, 16), x),
		errorOf(b.ReaderAt(noContext, s).ReadAt(make([]byte, 8), 0)), errorOf(b.WriterAt(noContext, s).WriteAt(make([]byte, 8), 0)),
		b.UploadFrom(noContext, s, bytes.NewReader(make([]byte, 64)), 0),
	} {
		r.refused(err, "the context is nil")
	}

	r.Holds(b, want)
	r.equal("statistics", r.Dev.Stats().Kinds, before)
}

func TestBadConfigsAreNamed(t *testing.T) {
	r := newPair(t)
	for cause, config := range map[string]gpumem.AllocatorConfig{
		"not a kind of memory":     {Kind: 9},
		"not a strategy":           {Strategy: 9},
		`"kv": the Limit -1`:       {Name: "kv", Limit: -1},
		"Reserve -1 is negative":   {Reserve: -1},
		"ChunkSize -1 is negative": {ChunkSize: -1},
		"above the greatest":       {PageSize: math.MaxInt},
		"above the Limit":          {Limit: 1 << 20, Reserve: 2 << 20},
		"no other Kind":            {Strategy: gpumem.DriverPool, Kind: gpumem.Pinned},
		"or Resource":              {Strategy: gpumem.DriverPool, Resource: &lender{}},
		"cannot Reserve":           {Strategy: gpumem.Direct, Reserve: 1},
		"only the Pool strategy":   {Strategy: gpumem.Direct, ChunkSize: 1},
		"has a PageSize":           {Kind: gpumem.Host, PageSize: 2 << 20},
	} {
		r.refused(errorOf(r.Dev.NewAllocator(config)), cause)
	}
	r.equal("allocators", len(r.Dev.Stats().Allocators), len(everyKind))
}
