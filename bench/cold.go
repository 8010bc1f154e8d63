package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"strings"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/sys/pagecache"
	"github.com/gpumem/gpumem/safetensors"
)

func init() { register("cold", benchCold) }

const (
	// coldScale makes the Llama file 8 GiB.
	coldScale = 2.15
	// coldBudget is when the section stops repeating, since each run takes seconds.
	coldBudget = 80 * time.Second
)

// coldContestant reads a file that is not cached.
type coldContestant struct {
	name  string
	once  func() (nanoseconds float64, err error)
	times []float64
	err   error
}

func (c *coldContestant) run(path string) {
	if c.err == nil {
		c.err = pagecache.Evict(path)
	}
	if c.err == nil {
		elapsed, err := c.once()
		c.times, c.err = append(c.times, elapsed), err
	}
}

func (c *coldContestant) figure() figure {
	if c.err != nil {
		return failed(c.name, c.err)
	}
	return milliseconds(c.name, c.times)
}

func benchCold(b *bench) error {
	if runtime.GOOS != "linux" {
		return nil // Nothing else evicts a file on request.
	}
	deadline := time.Now().Add(coldBudget)
	python := b.startColdPeer()
	defer python.stop()
	file, err := writeLlama(coldScale * b.Scale)
	if err != nil {
		return err
	}
	defer file.remove()
	s, err := b.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	best, rates, err := fastestPlainReader(file)
	if err != nil {
		return err
	}
	loader := modelLoader{ctx: context.Background(), stream: s, path: file.path}
	// add notes the rate, and the reads of our last load.
	var reads []safetensors.FileRead
	add := func(r row) {
		if r.Ours != nil && len(reads) > 0 {
			r = r.noting("%.2f GB/s, %s: %s", float64(file.size)/1e6/r.Ours.Value, reads[0].Method, reads[0].Reason)
		}
		b.add(r)
	}
	ours := func(opts ...safetensors.LoadOption) *coldContestant {
		opts = append(opts, safetensors.WithReads(func(r []safetensors.FileRead) { reads = r }))
		return &coldContestant{name: us, once: func() (float64, error) { return loader.timeOnce(opts) }}
	}
	for _, direct := range []bool{true, false} {
		forced := ours(safetensors.WithDirectIO(direct))
		if forced.run(file.path); !errors.Is(forced.err, errors.ErrUnsupported) {
			add(newRow(fmt.Sprintf("Load a cold %v once, WithDirectIO(%t)", file, direct), forced.figure(), nil))
		}
	}
	auto, loadFile := ours(), python.contestant(file.path)
	plain := &coldContestant{name: best.String(), once: func() (float64, error) { return best.read(file.path, file.size) }}
	for round, last := 0, time.Duration(0); round == 0 || round < b.Runs && time.Until(deadline) > last; round++ {
		start := time.Now()
		order := []*coldContestant{auto, plain, loadFile}
		if round%2 == 1 { // The first follows the eviction of all that load_file has cached, which can slow it.
			order[0], order[1] = plain, auto
		}
		for _, c := range order {
			c.run(file.path)
		}
		last = time.Since(start)
	}
	add(faster(fmt.Sprintf("Load a cold %v, allocation included", file), 1.3, auto.figure(), loadFile.figure()).noting("%d runs", len(auto.times)))
	add(faster("The same against the fastest plain reading, which copies nothing to the device", 0.95, auto.figure(), plain.figure()).
		noting("GB/s on an eighth of the file: %s", strings.Join(rates, "; ")))
	return nil
}

// fastestPlainReader tries each on the first eighth of the file, and lists their rates.
func fastestPlainReader(file llamaFile) (best plainReader, rates []string, err error) {
	size, least := file.size/8, math.Inf(1)
	for _, reader := range plainReaders {
		c := coldContestant{once: func() (float64, error) { return reader.read(file.path, size) }}
		switch c.run(file.path); {
		case reader.direct && errors.Is(c.err, errors.ErrUnsupported):
			continue
		case c.err != nil:
			return best, nil, c.err
		case c.times[0] < least:
			best, least = reader, c.times[0]
		}
		rates = append(rates, fmt.Sprintf("%v %.2f", reader, float64(size)/c.times[0]))
	}
	return best, rates, nil
}

// timeOnce times one load into an empty pool, from the opening of the file.
func (l modelLoader) timeOnce(opts []safetensors.LoadOption) (float64, error) {
	return l.timeFrom(func() (*safetensors.Model, error) { return safetensors.Open(l.path) }, opts...)
}

// timeFrom is timeOnce for a model that has the bytes of l's file, wherever it is.
func (l modelLoader) timeFrom(open func() (*safetensors.Model, error), opts ...safetensors.LoadOption) (float64, error) {
	a := l.stream.Device().Allocator(gpumem.GPU)
	if err := l.empty(a); err != nil {
		return 0, err
	}
	start := clock()
	model, err := open()
	if err != nil {
		return 0, err
	}
	defer model.Close()
	tensors, err := model.Load(l.ctx, l.stream, a, opts...)
	elapsed := clock() - start
	if err != nil {
		return 0, err
	}
	return elapsed, errors.Join(l.verify(tensors), tensors.Free(), l.empty(a))
}
