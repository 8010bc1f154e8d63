// Cublas multiplies two of our tensors with cuBLAS, on our stream, and checks the product. It shows how to use any
// CUDA library: call it inside Device.Do, and give it Stream.Handle and Tensor.Ptr.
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

// The product is of an m by k matrix and a k by n one.
const m, k, n = 96, 160, 128

func main() {
	library := flag.String("library", os.Getenv("CUBLAS_LIBRARY"),
		"the path of libcublas.so, by default $CUBLAS_LIBRARY or else the system's")
	flag.Parse()
	log.SetFlags(0)
	if err := run(context.Background(), *library); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, library string) (err error) {
	dev, err := gpumem.Open("")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	if errors.Is(dev.Require(gpumem.FeatureKernels), errors.ErrUnsupported) {
		return errors.New("cuBLAS needs an NVIDIA GPU, and this is the host device; run it on a machine with one")
	}
	s, err := dev.NewStream()
	if err != nil {
		return err
	}
	blas, err := openCUBLAS(library, s)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, blas.close()) }()

	a, b := smallIntegers(m*k, 7), smallIntegers(k*n, 11)
	product, err := multiply(ctx, s, blas, a, b)
	if err == nil {
		err = verify(product, a, b)
	}
	if err == nil {
		fmt.Printf("cuBLAS multiplied %dx%d by %dx%d on %s, and the product is right\n", m, k, k, n, dev.Info().Name)
	}
	return err
}

func multiply(ctx context.Context, s *gpumem.Stream, blas *cublas, left, right []float32) ([]float32, error) {
	a, aErr := s.NewTensor(dtype.Float32, m, k)
	defer a.Free()
	b, bErr := s.NewTensor(dtype.Float32, k, n)
	defer b.Free()
	c, cErr := s.NewTensor(dtype.Float32, m, n)
	defer c.Free()
	if err := errors.Join(aErr, bErr, cErr); err != nil {
		return nil, err
	}
	if err := errors.Join(gpumem.Upload(ctx, s, a, left), gpumem.Upload(ctx, s, b, right)); err != nil {
		return nil, err
	}
	if err := blas.matmul(c, a, b); err != nil {
		return nil, err
	}
	product := make([]float32, c.Len())
	return product, gpumem.Download(ctx, s, product, c)
}

// smallIntegers have sums of products that are exact in any order.
func smallIntegers(count, period int) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(i%period - period/2)
	}
	return values
}

func verify(product, a, b []float32) error {
	for at, got := range product {
		row, column, want := at/n, at%n, float32(0)
		for i := range k {
			want += a[row*k+i] * b[i*n+column]
		}
		if got != want {
			return fmt.Errorf("element (%d, %d) of the product is %g, not %g", row, column, got, want)
		}
	}
	return nil
}
