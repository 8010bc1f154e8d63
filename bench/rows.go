package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func init() { register("rows", benchRows) }

const rowBytes, kvLayers = 16 << 10, 64

// kvCache is GPU and pinned memory of one size. Half of its rows go out while the other half come in.
type kvCache struct {
	gpu, pinned gpumem.Buffer
	out, in     *gpumem.Stream
}

// rowMove is the arguments of one CopyRows.
type rowMove struct {
	layers           []gpumem.TensorPair
	dstRows, srcRows []int
}

func (m rowMove) queue(s *gpumem.Stream, opts ...gpumem.CopyOption) error {
	return s.CopyRows(m.layers, m.dstRows, m.srcRows, opts...)
}

func (b *bench) withKVCache(rows int, work func(kvCache) error) (err error) {
	var c kvCache
	if c.out, err = b.dev.NewStream(); err != nil {
		return err
	}
	defer c.out.Close()
	if c.in, err = b.dev.NewStream(); err != nil {
		return err
	}
	defer c.in.Close()
	if c.gpu, err = c.out.Alloc(2 * rows * rowBytes); err != nil {
		return err
	}
	defer c.gpu.Free()
	if c.pinned, err = b.dev.Allocator(gpumem.Pinned).Alloc(nil, c.gpu.Len()); err != nil {
		return err
	}
	defer c.pinned.Free()
	return errors.Join(work(c), c.sync())
}

func (c kvCache) sync() error {
	return errors.Join(c.out.Sync(context.Background()), c.in.Sync(context.Background()))
}

// scramble gives each row, on either side, bytes of its own.
func (c kvCache) scramble() error {
	data, err := c.pinned.Bytes()
	random := rand.NewChaCha8([32]byte{})
	_, _ = random.Read(data)
	err = errors.Join(err, c.gpu.CopyFrom(c.out, c.pinned), c.sync())
	_, _ = random.Read(data)
	return err
}

// moves cuts the cache into layers, and scatters the rows on both sides.
func (c kvCache) moves(layers int) (spill, restore rowMove, err error) {
	rows := c.gpu.Len() / rowBytes / layers
	for i := range layers {
		layerOf := func(b gpumem.Buffer) gpumem.Tensor {
			all, shapeErr := gpumem.AsTensor(b, dtype.BFloat16, layers, rows, rowBytes/2)
			layer, indexErr := all.At(i)
			err = errors.Join(err, shapeErr, indexErr)
			return layer
		}
		gpu, pinned := layerOf(c.gpu), layerOf(c.pinned)
		spill.layers = append(spill.layers, gpumem.TensorPair{Dst: pinned, Src: gpu})
		restore.layers = append(restore.layers, gpumem.TensorPair{Dst: gpu, Src: pinned})
	}
	random := rand.New(rand.NewPCG(1, 2))
	blocks, slots := random.Perm(rows), random.Perm(rows)
	spill.dstRows, spill.srcRows, restore.dstRows, restore.srcRows = slots[:rows/2], blocks[:rows/2], blocks[rows/2:], slots[rows/2:]
	return spill, restore, err
}

// verify checks every row of the last layer.
func (m rowMove) verify(s *gpumem.Stream) error {
	last := m.layers[len(m.layers)-1]
	dst, src := make([]byte, last.Dst.Buffer().Len()), make([]byte, last.Src.Buffer().Len())
	_, dstErr := last.Dst.Buffer().ReaderAt(context.Background(), s).ReadAt(dst, 0)
	_, srcErr := last.Src.Buffer().ReaderAt(context.Background(), s).ReadAt(src, 0)
	if err := errors.Join(dstErr, srcErr); err != nil {
		return err
	}
	for i, row := range m.dstRows {
		if !bytes.Equal(dst[row*rowBytes:][:rowBytes], src[m.srcRows[i]*rowBytes:][:rowBytes]) {
			return fmt.Errorf("row %d arrived with wrong bytes", row)
		}
	}
	return nil
}

// timeBothWays returns the median time of the two together, and that of the slower one's queueing.
func (b *bench) timeBothWays(c kvCache, who string, out, in func() error) (whole, queueing figure) {
	var queued []float64
	times, err := repeat(2*(1+b.Runs), func() (float64, error) {
		start := clock()
		err := out()
		between := clock()
		err = errors.Join(err, in())
		queued = append(queued, max(between-start, clock()-between))
		err = errors.Join(err, c.sync())
		return clock() - start, err
	})
	if err != nil {
		return failed(who, err), failed(who, err)
	}
	// The first run warms up.
	return figure{Who: who, Value: median(times[2:]) / 1e3, Unit: "us"}, figure{Who: who, Value: median(queued[2:]) / 1e3, Unit: "us"}
}

// timeLink copies as many bytes as the rows have, in one piece each way.
func (b *bench) timeLink(c kvCache) figure {
	const who = "one cuMemcpyAsync each way"
	if !b.Peers || !b.onGPU() {
		return failed(who, errNoPeers)
	}
	half := c.gpu.Len() / 2
	copyHalf := func(s *gpumem.Stream, dst, src gpumem.Buffer, at int) error {
		to, dstErr := dst.Slice(at, half)
		from, srcErr := src.Slice(at, half)
		return errors.Join(dstErr, srcErr, to.CopyFrom(s, from))
	}
	whole, _ := b.timeBothWays(c, who,
		func() error { return copyHalf(c.out, c.pinned, c.gpu, 0) }, func() error { return copyHalf(c.in, c.gpu, c.pinned, half) })
	return whole
}

func benchRows(b *bench) error {
	rows := kvLayers * b.scaled(16384/kvLayers)
	return b.withKVCache(rows, func(c kvCache) error {
		link := b.timeLink(c)
		for _, layers := range []int{kvLayers, 1} {
			spill, restore, err := c.moves(layers)
			if err := errors.Join(err, c.scramble()); err != nil {
				return err
			}
			whole, queueing := b.timeBothWays(c, us, func() error { return spill.queue(c.out) }, func() error { return restore.queue(c.in) })
			if err := errors.Join(whole.err, spill.verify(c.out), restore.verify(c.in)); err != nil {
				return err
			}
			name := fmt.Sprintf("CopyRows, %d x %d rows of %d KiB", layers, rows/layers, rowBytes>>10)
			b.add(faster(name+", out and in at once", 0.8, whole, link).noting("%.0f GB/s", float64(c.gpu.Len())/whole.Value/1e3))
			b.add(atMost(name+": queueing", 300, queueing))
		}
		return nil
	})
}
