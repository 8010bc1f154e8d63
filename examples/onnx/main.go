// Onnx runs a small network in ONNX Runtime, with no cgo, and checks the result. The engine allocates its weights and
// intermediates from our pool, and reads and writes our tensors in place.
//
// The path for the CUDA provider follows ONNX Runtime's header and sources, but has not been run.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func main() {
	library := flag.String("library", os.Getenv("ONNXRUNTIME_LIBRARY"),
		"the path of libonnxruntime.so, by default $ONNXRUNTIME_LIBRARY or else the system's")
	cuda := flag.Bool("cuda", false, "use the CUDA provider instead of the CPU's")
	limit := flag.Int("limit", 64, "the pool's limit in MiB, or 0 for none")
	batch := flag.Int("batch", 256, "the rows of the input")
	flag.Parse()
	log.SetFlags(0)
	if *batch < 1 {
		log.Fatalf("-batch is %d; it must be at least 1", *batch)
	}
	if err := run(context.Background(), *library, *cuda, *limit<<20, *batch); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, library string, cuda bool, limit, batch int) (err error) {
	ort, err := loadAPI(library)
	if err != nil {
		return err
	}
	dev, err := gpumem.Open("")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	config := gpumem.AllocatorConfig{Name: "onnx", Kind: gpumem.Host, Limit: limit}
	if cuda {
		if dev.Info().Backend != "cuda" {
			return errors.New("-cuda needs an NVIDIA GPU, and this is the host device; leave it out to run on the CPU")
		}
		config.Kind = gpumem.GPU
	}
	pool, poolErr := dev.NewAllocator(config)
	s, streamErr := dev.NewStream()
	if err := errors.Join(poolErr, streamErr); err != nil {
		return err
	}

	net := newNetwork()
	engine, err := openSession(ctx, ort, s, pool, net.onnx())
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, engine.close()) }()
	input := randomValues(batch*inputWidth, 1)
	output, err := infer(ctx, engine, input)
	if err == nil {
		err = net.verify(input, output)
	}
	if err == nil {
		fmt.Printf("ONNX Runtime %s ran %d rows, and the result is right\n%v\n", ort.version, batch, pool.Stats())
	}
	return err
}

func infer(ctx context.Context, engine *session, input []float32) ([]float32, error) {
	s, batch := engine.stream, len(input)/inputWidth
	x, xErr := engine.pool.NewTensor(s, dtype.Float32, batch, inputWidth)
	defer x.Free()
	y, yErr := engine.pool.NewTensor(s, dtype.Float32, batch, outputWidth)
	defer y.Free()
	if err := errors.Join(xErr, yErr); err != nil {
		return nil, err
	}
	if err := gpumem.Upload(ctx, s, x, input); err != nil {
		return nil, err
	}
	if err := engine.run(ctx, x, y); err != nil {
		return nil, err
	}
	output := make([]float32, y.Len())
	return output, gpumem.Download(ctx, s, output, y)
}
