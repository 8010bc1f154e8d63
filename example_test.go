package gpumem_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

// orExit and exitOn keep the examples short. A program would return the error.
func orExit[T any](value T, err error) T {
	exitOn(err)
	return value
}

func exitOn(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx, dev := context.Background(), orExit(gpumem.Open(""))
	defer dev.Close()
	s := orExit(dev.NewStream())

	x := orExit(s.NewTensor(dtype.Float32, 2, 3))
	defer x.Free()
	exitOn(gpumem.Upload(ctx, s, x, []float32{1, 2, 3, 4, 5, 6}))

	row := make([]float32, 3)
	exitOn(gpumem.Download(ctx, s, row, orExit(x.At(1))))
	fmt.Println(row)
	// Output: [4 5 6]
}

// Input that is written straight into pinned memory needs no staging copy.
func ExampleValues() {
	dev := orExit(gpumem.Open(""))
	defer dev.Close()
	s := orExit(dev.NewStream())

	input := orExit(dev.Allocator(gpumem.Pinned).NewTensor(s, dtype.Int32, 3))
	copy(orExit(gpumem.Values[int32](input)), []int32{101, 7592, 102})
	tokens := orExit(input.Clone(s, dev.Allocator(gpumem.GPU)))
	defer tokens.Free()
	exitOn(input.Free()) // It is not reused until the copy has finished.
	fmt.Println(orExit(tokens.Text(context.Background(), s)))
	// Output: [ 101, 7592,  102]
}

func ExampleDevice_Require() {
	dev := orExit(gpumem.Open("host"))
	defer dev.Close()
	if lack, ok := errors.AsType[*gpumem.UnsupportedError](dev.Require(gpumem.FeatureKernels)); ok {
		fmt.Println("no", lack.Feature)
	}
	// Output: no kernels
}

func ExampleStream_CopyBatch() {
	ctx, dev := context.Background(), orExit(gpumem.Open(""))
	defer dev.Close()
	s := orExit(dev.NewStream())
	table, picked := orExit(s.NewTensor(dtype.Int32, 3, 2)), orExit(s.NewTensor(dtype.Int32, 2, 2))
	defer table.Free()
	defer picked.Free()
	exitOn(gpumem.Upload(ctx, s, table, []int32{1, 2, 3, 4, 5, 6}))

	var copies []gpumem.Copy
	for i, row := range []int{2, 0} {
		copies = append(copies, gpumem.Copy{Dst: orExit(picked.At(i)).Buffer(), Src: orExit(table.At(row)).Buffer()})
	}
	exitOn(s.CopyBatch(copies))
	fmt.Println(orExit(picked.Text(ctx, s)))
	// Output:
	// [[5, 6],
	//  [1, 2]]
}

func ExampleStream_CopyRows() {
	ctx, dev := context.Background(), orExit(gpumem.Open(""))
	defer dev.Close()
	s := orExit(dev.NewStream())
	cache, saved := orExit(s.NewTensor(dtype.Int32, 3, 2)), orExit(dev.Allocator(gpumem.Pinned).NewTensor(s, dtype.Int32, 2, 2))
	defer cache.Free()
	defer saved.Free()
	exitOn(gpumem.Upload(ctx, s, cache, []int32{1, 2, 3, 4, 5, 6}))

	exitOn(s.CopyRows([]gpumem.TensorPair{{Dst: saved, Src: cache}}, []int{0, 1}, []int{2, 0}))
	fmt.Println(orExit(saved.Text(ctx, s)))
	// Output:
	// [[5, 6],
	//  [1, 2]]
}

func ExampleStream_Capture() {
	ctx, dev := context.Background(), orExit(gpumem.Open(""))
	defer dev.Close()
	s := orExit(dev.NewStream())
	in, out := orExit(s.NewTensor(dtype.Int32, 2)), orExit(s.NewTensor(dtype.Int32, 2))
	defer in.Free()
	defer out.Free()

	step := orExit(s.Capture(func() error { return out.CopyFrom(s, in) }))
	defer step.Close()
	for i := range int32(2) {
		exitOn(gpumem.Fill(s, in, i))
		exitOn(step.Launch(s))
		fmt.Println(orExit(out.Text(ctx, s)))
	}
	// Output:
	// [0, 0]
	// [1, 1]
}

func ExampleGraphPool() {
	ctx, dev := context.Background(), orExit(gpumem.Open(""))
	defer dev.Close()
	s, pool := orExit(dev.NewStream()), orExit(dev.NewGraphPool())
	defer pool.Close()
	scratch, out := orExit(dev.NewAllocator(gpumem.AllocatorConfig{})), orExit(s.NewTensor(dtype.Int32, 2))
	defer out.Free()

	for _, batch := range []int{1024, 256} {
		step := orExit(pool.Capture(s, func() error {
			hidden := orExit(scratch.NewTensor(s, dtype.Int32, batch, 2))
			defer hidden.Free()
			exitOn(gpumem.Fill(s, hidden, int32(batch)))
			return out.CopyFrom(s, orExit(hidden.At(0)))
		}))
		defer step.Close()
		exitOn(step.Launch(s))
		fmt.Println(orExit(out.Text(ctx, s)), scratch.Stats().InUse)
	}
	// Output:
	// [1024, 1024] 8192
	// [256, 256] 8192
}

func ExampleOpen() {
	dev := orExit(gpumem.Open("host")) // "" takes a GPU if there is one
	defer dev.Close()
	fmt.Println(dev.Stats())
	// Output: host in use / reserved: gpu 0 B / 0 B, host 0 B / 0 B, pinned 0 B / 0 B, managed 0 B / 0 B
}

func ExampleTensor() {
	ctx, dev := context.Background(), orExit(gpumem.Open(""))
	defer dev.Close()
	s := orExit(dev.NewStream())

	x := orExit(s.NewTensor(dtype.Float32, 2, 3))
	defer x.Free()
	exitOn(gpumem.Upload(ctx, s, x, []float32{1, 2, 3, 4, 5, 6}))
	exitOn(gpumem.Fill(s, orExit(x.At(1)), float32(0)))
	fmt.Println(orExit(x.Text(ctx, s)))
	// Output:
	// [[1, 2, 3],
	//  [0, 0, 0]]
}

func ExampleBuffer_Retain() {
	dev := orExit(gpumem.Open(""))
	defer dev.Close()
	s := orExit(dev.NewStream())

	b := orExit(s.Alloc(1024))
	view := orExit(b.Slice(256, 64))
	kept := orExit(view.Retain())
	defer kept.Free()
	exitOn(b.Free())
	fmt.Println(view.Fill(s, 0))
	fmt.Println(kept.Fill(s, 0))
	// Output:
	// gpumem: fill: the buffer has been freed
	// <nil>
}

func ExampleAllocator() {
	dev := orExit(gpumem.Open(""))
	defer dev.Close()
	s := orExit(dev.NewStream())

	cache := orExit(dev.NewAllocator(gpumem.AllocatorConfig{Name: "kv", Limit: 8 << 20}))
	b := orExit(cache.Alloc(s, 6<<20))
	defer b.Free()
	_, err := cache.Alloc(s, 4<<20)
	if full, ok := errors.AsType[*gpumem.OutOfMemoryError](err); ok {
		fmt.Println(full.Requested>>20, "MiB asked,", (full.Limit-full.InUse)>>20, "MiB left")
	}
	// Output: 4 MiB asked, 2 MiB left
}

func ExampleStream_Run() {
	dev := orExit(gpumem.Open(""))
	defer dev.Close()
	s := orExit(dev.NewStream())

	b := orExit(dev.Allocator(gpumem.Pinned).Alloc(s, 4))
	exitOn(b.Fill(s, 7))
	exitOn(s.Run(func(data [][]byte) error {
		fmt.Printf("%d\n", data[0])
		return nil
	}, b))
	exitOn(b.Free()) // The memory lasts until the function has returned.
	exitOn(s.Sync(context.Background()))
	// Output: [7 7 7 7]
}

func ExampleEvent() {
	dev := orExit(gpumem.Open(""))
	defer dev.Close()
	producer, consumer := orExit(dev.NewStream()), orExit(dev.NewStream())
	filled := orExit(dev.NewEvent())

	x := orExit(producer.NewTensor(dtype.Int32, 3))
	defer x.Free()
	exitOn(gpumem.Fill(producer, x, int32(42)))
	exitOn(producer.Record(filled))
	exitOn(consumer.Wait(filled))
	fmt.Println(orExit(x.Text(context.Background(), consumer)))
	// Output: [42, 42, 42]
}
