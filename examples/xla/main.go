// Xla runs a small transformer through XLA on weights that gpumem loaded, with no copy, and compares the logits with
// JAX's. It is a module of its own because go-xla needs cgo.
//
//	python3 reference.py FOLDER
//	go run . -plugin PLUGIN.so FOLDER
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"maps"
	"math"
	"os"
	"path/filepath"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/safetensors"
)

// tolerance bounds the error of each logit. They are about 1 in size, so it admits float32 sums in any order, but not
// products that were rounded to TF32.
const tolerance = 1e-4

func main() {
	plugin := flag.String("plugin", os.Getenv("PJRT_PLUGIN"),
		"the path of a PJRT plug-in for the device, such as JAX's xla_cuda_plugin.so; by default $PJRT_PLUGIN")
	flag.Parse()
	log.SetFlags(0)
	if *plugin == "" || flag.NArg() != 1 {
		log.Fatal("usage: xla -plugin PLUGIN.so FOLDER, where FOLDER is one that reference.py wrote")
	}
	if err := run(context.Background(), *plugin, flag.Arg(0)); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, plugin, folder string) (err error) {
	dev, err := gpumem.Open("")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	s, err := dev.NewStream()
	if err != nil {
		return err
	}
	tensors, err := load(ctx, s, filepath.Join(folder, "model.safetensors"), filepath.Join(folder, "sample.safetensors"))
	if err != nil {
		return err
	}
	defer tensors.Free()
	want := make([]float32, tensors["logits"].Len())
	if err := gpumem.Download(ctx, s, want, tensors["logits"]); err != nil {
		return fmt.Errorf("read JAX's logits: %w", err)
	}
	model, err := buildTransformer(tensors)
	if err != nil {
		return err
	}

	client, err := newClient(plugin, dev)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Destroy()) }()
	got, err := execute(ctx, s, client, model, tensors)
	if err != nil {
		return err
	}
	worst, err := compare(got, want)
	if err == nil {
		fmt.Printf("%d logits from XLA on %s match JAX's to %.2g\n", len(got), dev.Info().Name, worst)
	}
	return err
}

// load brings the tensors of all the files to the device.
func load(ctx context.Context, s *gpumem.Stream, paths ...string) (safetensors.Tensors, error) {
	all := safetensors.Tensors{}
	for _, path := range paths {
		file, err := safetensors.Open(path)
		if err != nil {
			return nil, errors.Join(err, all.Free())
		}
		tensors, err := file.Load(ctx, s, s.Device().Allocator(gpumem.GPU))
		maps.Copy(all, tensors)
		if err := errors.Join(err, file.Close()); err != nil {
			return nil, errors.Join(err, all.Free())
		}
	}
	return all, nil
}

// compare returns the largest difference, and an error if that is over the tolerance.
func compare(got, want []float32) (worst float64, err error) {
	if len(got) != len(want) {
		return 0, fmt.Errorf("there are %d logits, and JAX has %d", len(got), len(want))
	}
	for i := range got {
		worst = max(worst, math.Abs(float64(got[i]-want[i])))
	}
	if worst > tolerance || math.IsNaN(worst) {
		return worst, fmt.Errorf("the logits differ from JAX's by up to %.2g, over the tolerance of %g", worst, tolerance)
	}
	return worst, nil
}
