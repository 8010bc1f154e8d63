package safetensors_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/safetensors"
)

func ExampleModel_Load() {
	model, err := safetensors.Open("testdata/sharded")
	if err != nil {
		log.Panic(err)
	}
	defer model.Close()
	dev, err := gpumem.Open("")
	if err != nil {
		log.Panic(err)
	}
	defer dev.Close()
	s, err := dev.NewStream()
	if err != nil {
		log.Panic(err)
	}

	// The first of three ranks takes its columns of each matrix, and the other tensors whole.
	weights, err := model.Load(context.Background(), s, dev.Allocator(gpumem.GPU),
		safetensors.WithParts(func(info safetensors.Info) safetensors.Part {
			if strings.HasSuffix(info.Name, ".w") {
				return safetensors.Split(1, 0, 3)
			}
			return safetensors.Part{}
		}))
	if err != nil {
		log.Panic(err)
	}
	defer weights.Free()
	for info := range model.All() {
		fmt.Println(info.Name, info.DType, info.Shape, weights[info.Name].Shape())
	}
	// Output:
	// l0.w bfloat16 [8 8] [8 3]
	// l1.w bfloat16 [8 8] [8 3]
	// norm float32 [8] [8]
}
