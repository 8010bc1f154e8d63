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
