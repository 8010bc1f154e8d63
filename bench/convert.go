package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/safetensors"
)

func init() { register("convert", benchConvert) }

// convertTarget is the share of the plain load's rate, in bytes of the file, that a converting load should reach.
const convertTarget = 0.9

func benchConvert(b *bench) error {
	file, err := writeLlamaOf(dtype.Float32, b.Scale/2)
	if err != nil {
		return err
	}
	defer file.remove()
	model, err := safetensors.Open(file.path)
	if err != nil {
		return err
	}
	defer model.Close()
	s, err := b.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	pool, err := b.dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench"})
	if err != nil {
		return err
	}
	defer pool.Close()
	c := convertRig{modelLoader{context.Background(), s, file.path, b.Runs}, model, pool}
	b.add(c.compare(fmt.Sprintf("Load a cached float32 %v as bfloat16, allocation included", file), c.timeLoad))
	b.add(c.compare("The same conversion into tensors that exist already", c.timeLoadInto))
	if b.onGPU() {
		b.add(atMost("GPU memory that the conversion takes besides its tensors", 64, c.extraMemory()))
	}
	return nil
}

// convertRig loads one open model of float32 into a pool of its own, which is empty between measurements.
type convertRig struct {
	modelLoader
	model *safetensors.Model
	pool  *gpumem.Allocator
}

// compare has the two types take turns, so that a slow spell of the machine falls on both. It leaves out the first turn.
func (c convertRig) compare(name string, once func(dtype.Type) (float64, error)) row {
	times := map[dtype.Type][]float64{}
	for range 1 + c.runs {
		for _, elem := range []dtype.Type{dtype.Float32, dtype.BFloat16} {
			elapsed, err := once(elem)
			if err = errors.Join(err, c.empty(c.pool)); err != nil {
				return newRow(name, failed(us, err), nil)
			}
			times[elem] = append(times[elem], elapsed)
		}
	}
	ours, plain := milliseconds(us, times[dtype.BFloat16][1:]), milliseconds("plain load", times[dtype.Float32][1:])
	megabytes := float64(c.model.Size()) / 1e6
	return faster(name, convertTarget, ours, plain).noting("%.1f and %.1f GB/s of the file", megabytes/ours.Value, megabytes/plain.Value)
}

func (c convertRig) timeLoad(elem dtype.Type) (float64, error) {
	start := clock()
	tensors, err := c.model.Load(c.ctx, c.stream, c.pool, safetensors.WithDType(elem))
	elapsed := clock() - start
	if err != nil {
		return 0, err
	}
	return elapsed, errors.Join(c.check(tensors, elem), tensors.Free())
}

func (c convertRig) timeLoadInto(elem dtype.Type) (float64, error) {
	tensors, err := c.blankTensors(elem)
	defer tensors.Free()
	if err != nil {
		return 0, err
	}
	start := clock()
	err = c.model.LoadInto(c.ctx, c.stream, tensors, safetensors.WithConversion())
	elapsed := clock() - start
	return elapsed, errors.Join(err, c.check(tensors, elem))
}

// blankTensors returns what it has allocated even with an error.
func (c convertRig) blankTensors(elem dtype.Type) (safetensors.Tensors, error) {
	tensors := safetensors.Tensors{}
	for info := range c.model.All() {
		t, err := c.pool.NewTensor(c.stream, elem, info.Shape...)
		if err != nil {
			return tensors, err
		}
		tensors[info.Name] = t
	}
	return tensors, c.clear(tensors)
}

// extraMemory is the furthest that the device's free memory falls while existing tensors are filled.
func (c convertRig) extraMemory() figure {
	tensors, err := c.blankTensors(dtype.BFloat16)
	defer tensors.Free()
	if err != nil {
		return failed(us, err)
	}
	before, asking := c.stream.Device().Available()
	least := before
	err = c.model.LoadInto(c.ctx, c.stream, tensors, safetensors.WithConversion(), safetensors.WithProgress(func(int, int) {
		free, err := c.stream.Device().Available()
		least, asking = min(least, free), errors.Join(asking, err)
	}))
	if err = errors.Join(err, asking); err != nil {
		return failed(us, err)
	}
	return mebibytes(us, before-least)
}

// check compares the start, middle and end of each tensor with the file.
func (c convertRig) check(tensors safetensors.Tensors, elem dtype.Type) error {
	if elem == dtype.Float32 {
		return c.verify(tensors)
	}
	file, err := os.Open(c.path)
	if err != nil {
		return err
	}
	defer file.Close()
	for info := range c.model.All() {
		count := min(info.Size/4, 1024)
		got, stored := make([]byte, 2*count), make([]byte, 4*count)
		for _, at := range []int{0, (info.Size/4 - count) / 2, info.Size/4 - count} {
			_, fromDevice := tensors[info.Name].Buffer().ReaderAt(c.ctx, c.stream).ReadAt(got, int64(2*at))
			_, fromFile := file.ReadAt(stored, info.Offset+int64(4*at))
			if err := errors.Join(fromDevice, fromFile); err != nil {
				return err
			}
			for i := range count {
				want := dtype.ToBF16(math.Float32frombits(binary.LittleEndian.Uint32(stored[4*i:])))
				if dtype.BF16(binary.LittleEndian.Uint16(got[2*i:])) != want {
					return fmt.Errorf("element %d of %s is not the file's, rounded", at+i, info.Name)
				}
			}
		}
	}
	return nil
}
