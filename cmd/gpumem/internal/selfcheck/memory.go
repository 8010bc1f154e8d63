package selfcheck

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

// poolCheck fills a pool to its limit and frees every other page, so that a larger block fits only if pages move.
func poolCheck(w *worker) (path, detail string, err error) {
	const pages = 8
	page, moves := 2<<20, w.dev.Require(gpumem.FeatureVirtualMemory) == nil
	cfg := gpumem.AllocatorConfig{Name: "check"}
	if moves {
		page = (*core.Device)(w.dev).Info().PageSize
		cfg.Limit = pages * page
	}
	a, err := w.dev.NewAllocator(cfg)
	if err != nil {
		return "", "", err
	}
	path = pathOf(a)
	var blocks []filled
	for i := range pages + 1 {
		size := page
		if i == pages {
			size = pages / 2 * page
			if blocks, err = freeEveryOther(blocks); err != nil {
				return path, "", err
			}
		}
		block, err := w.allocFilled(a, size)
		if err != nil {
			return path, "", err
		}
		blocks = append(blocks, block)
	}
	for i, block := range blocks {
		err = errors.Join(err, w.verify(fmt.Sprint("block ", i), block.Buffer, block.want), block.Free())
	}
	moved := a.Stats().PageMoves
	if moves && moved == 0 {
		err = errors.Join(err, errors.New("the block fitted, but no page moved"))
	}
	detail = fmt.Sprintf("%s in %d blocks, after %d page moves", bytesize.Format(pages*page), len(blocks), moved)
	return path, detail, errors.Join(err, a.Close())
}

func pathOf(a *gpumem.Allocator) string {
	stats := a.Stats()
	return display.WithReason(stats.Path, stats.Reason)
}

// filled is a buffer and what it should hold.
type filled struct {
	gpumem.Buffer
	want []byte
}

func (w *worker) allocFilled(a *gpumem.Allocator, size int) (f filled, err error) {
	if f.Buffer, err = a.Alloc(w.s, size); err == nil {
		f.want, err = w.fillRandom(f.Buffer)
	}
	return f, err
}

func freeEveryOther(blocks []filled) (kept []filled, err error) {
	for i := 0; i < len(blocks); i += 2 {
		kept, err = append(kept, blocks[i+1]), errors.Join(err, blocks[i].Free())
	}
	return kept, err
}

// copyCheck passes bytes from a slice through every direction of copy, a batch and a fill, and back.
func copyCheck(w *worker) (path, detail string, err error) {
	const size = 5<<20 + 3
	var chain []filled
	defer func() {
		for _, f := range chain {
			err = errors.Join(err, f.Free())
		}
	}()
	for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.GPU, gpumem.Pinned, gpumem.GPU, gpumem.Host, gpumem.GPU} {
		f, err := w.allocFilled(w.dev.Allocator(kind), size)
		if err != nil {
			return path, "", err
		}
		chain = append(chain, f)
	}
	for _, a := range w.dev.Stats().Allocators {
		if a.Kind == gpumem.Pinned {
			path = "pinned memory: " + a.Path
		}
	}
	want := chain[0].want
	for i, dst := range chain[1:] {
		if err := dst.CopyFrom(w.s, chain[i].Buffer); err != nil {
			return path, "", err
		}
		if err := w.verify(fmt.Sprintf("a copy from %v to %v memory", chain[i].Kind(), dst.Kind()), dst.Buffer, want); err != nil {
			return path, "", err
		}
	}
	detail = bytesize.Format(size) + " between Go, GPU, pinned and host memory; a fill and a batch"
	return path, detail, w.fillAndBatch(chain[1].Buffer, chain[0].Buffer, want)
}

func (w *worker) fillAndBatch(dst, src gpumem.Buffer, source []byte) error {
	const filler, piece, pitch = 0xa5, 1001, 65537
	want := bytes.Repeat([]byte{filler}, dst.Len())
	var copies []gpumem.Copy
	for at := 0; at+pitch <= dst.Len(); at += pitch {
		to, toErr := dst.Slice(at+1, piece)
		from, fromErr := src.Slice(at, piece)
		if err := errors.Join(toErr, fromErr); err != nil {
			return err
		}
		copies = append(copies, gpumem.Copy{Dst: to, Src: from})
		copy(want[at+1:], source[at:at+piece])
	}
	if err := errors.Join(dst.Fill(w.s, filler), w.s.CopyBatch(copies)); err != nil {
		return err
	}
	return w.verify("a fill and a batch", dst, want)
}
