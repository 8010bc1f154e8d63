package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/safetensors"
)

func init() { register("load", benchLoad) }

func benchLoad(b *bench) error {
	measurePeer, stopPeer := b.startLoadFile()
	defer stopPeer()
	file, err := writeLlama(b.Scale)
	if err != nil {
		return err
	}
	defer file.remove()
	s, err := b.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	peer := measurePeer(file.path)
	l := modelLoader{context.Background(), s, file.path, b.Runs}
	add := func(name string, target float64, ours figure) {
		r := faster(name, target, ours, peer)
		if target == 0 && peer.err != nil {
			r = newRow(name, ours, nil)
		}
		if ours.err == nil {
			r.Note = fmt.Sprintf("%.1f GB/s", float64(file.size)/1e6/ours.Value)
		}
		b.add(r)
	}
	add(fmt.Sprintf("Load a cached %v, allocation included", file), 6, l.intoColdPool(b.dev.Allocator(gpumem.GPU)))
	for _, pageSize := range []int{8, 32} {
		add(fmt.Sprintf("The same into a pool of %d MiB pages", pageSize), 0, l.withPageSize(pageSize*bytesize.MiB))
	}
	add("The same into tensors that exist already", 0, l.intoExisting())
	b.addLoadMemory(file)
	return nil
}

// modelLoader times loads from the opening of the file until the last byte is on the device.
type modelLoader struct {
	ctx    context.Context //nolint:containedctx // It lasts for one section.
	stream *gpumem.Stream
	path   string
	runs   int
}

// median leaves out a first run, as the peer does.
func (l modelLoader) median(once func() (float64, error)) figure {
	times, err := repeat(1+l.runs, once)
	if err != nil {
		return failed(us, err)
	}
	return milliseconds(us, times[1:])
}

func (l modelLoader) load(a *gpumem.Allocator) (safetensors.Tensors, error) {
	model, err := safetensors.Open(l.path)
	if err != nil {
		return nil, err
	}
	defer model.Close()
	return model.Load(l.ctx, l.stream, a)
}

func (l modelLoader) intoColdPool(a *gpumem.Allocator) figure {
	if err := l.empty(a); err != nil {
		return failed(us, err)
	}
	return l.median(func() (float64, error) {
		start := clock()
		tensors, err := l.load(a)
		elapsed := clock() - start
		if err != nil {
			return 0, err
		}
		return elapsed, errors.Join(l.verify(tensors), tensors.Free(), l.empty(a))
	})
}

func (l modelLoader) empty(a *gpumem.Allocator) error {
	if _, err := a.Trim(l.ctx, 0); err != nil {
		return err
	}
	if stats := a.Stats(); stats.InUse == 0 && stats.Reserved > 0 {
		return fmt.Errorf("the pool is not cold: it keeps %s", bytesize.Format(stats.Reserved))
	}
	return nil
}

func (l modelLoader) withPageSize(size int) figure {
	a, err := l.stream.Device().NewAllocator(gpumem.AllocatorConfig{Name: "bench", PageSize: size})
	if err != nil {
		return failed(us, err)
	}
	defer a.Close()
	return l.intoColdPool(a)
}

func (l modelLoader) intoExisting() figure {
	a, err := l.stream.Device().NewAllocator(gpumem.AllocatorConfig{Name: "bench"})
	if err != nil {
		return failed(us, err)
	}
	defer a.Close()
	tensors, err := l.load(a)
	if err != nil {
		return failed(us, err)
	}
	defer tensors.Free()
	return l.median(func() (float64, error) {
		if err := l.clear(tensors); err != nil {
			return 0, err
		}
		start := clock()
		model, err := safetensors.Open(l.path)
		if err != nil {
			return 0, err
		}
		err = errors.Join(model.LoadInto(l.ctx, l.stream, tensors), model.Close())
		elapsed := clock() - start
		return elapsed, errors.Join(err, l.verify(tensors))
	})
}

func (l modelLoader) clear(tensors safetensors.Tensors) error {
	for _, t := range tensors {
		if err := t.Buffer().Fill(l.stream, 0); err != nil {
			return err
		}
	}
	return l.stream.Sync(l.ctx)
}

// verify compares the start, middle and end of each tensor with the file.
func (l modelLoader) verify(tensors safetensors.Tensors) error {
	model, err := safetensors.Open(l.path)
	if err != nil {
		return err
	}
	defer model.Close()
	file, err := os.Open(l.path)
	if err != nil {
		return err
	}
	defer file.Close()
	for info := range model.All() {
		size := min(info.Size, 4*bytesize.KiB)
		got, want := make([]byte, size), make([]byte, size)
		for _, at := range []int{0, (info.Size - size) / 2, info.Size - size} {
			_, err := tensors[info.Name].Buffer().ReaderAt(l.ctx, l.stream).ReadAt(got, int64(at))
			if err == nil {
				_, err = file.ReadAt(want, info.Offset+int64(at))
			}
			if err != nil || !bytes.Equal(got, want) {
				return errors.Join(fmt.Errorf("%s does not hold the file's bytes at offset %d", info.Name, at), err)
			}
		}
	}
	return nil
}
