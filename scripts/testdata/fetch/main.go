// Fetch loads the tensor "w" from a URL as bfloat16, and prints it.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/gpumem/gpumem"
	_ "github.com/gpumem/gpumem/cabi" // which must link without cgo
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/safetensors"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	ctx := context.Background()
	fsys, name, err := httpfs.New(ctx, os.Args[1])
	model := must(safetensors.OpenFS(must(fsys, err), name))
	dev := must(gpumem.Open(""))
	s := must(dev.NewStream())
	w := must(model.Load(ctx, s, dev.Allocator(gpumem.GPU), safetensors.WithDType(dtype.BFloat16)))["w"]
	values := make([]dtype.BF16, 2)
	must(w, gpumem.Download(ctx, s, values, w))
	fmt.Println(values[0].Float32(), values[1].Float32())
}
