package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// scenario plays a script. One that a fault has stopped must then succeed on the same device.
func scenario(t *testing.T, script func(*session)) testdev.Scenario {
	play := func(dev *gpumem.Device) error {
		ctx, cancel := context.WithTimeout(t.Context(), deadline)
		defer cancel()
		r := newSession(ctx, dev, nil)
		err := errors.Join(attempt(func() { r.S = r.NewStream(); script(r) }), r.end())
		if ctx.Err() != nil {
			return fmt.Errorf("it ended only at the deadline, with %v", err) //nolint:errorlint // The sweep must not excuse it.
		}
		return err
	}
	return func(dev *gpumem.Device) error {
		err := play(dev)
		if errors.Is(err, faulty.ErrInjected) {
			if again := play(dev); again != nil {
				return fmt.Errorf("%v had a lasting effect: %v", err, again) //nolint:errorlint // Likewise.
			}
		}
		return err
	}
}

func sweep(t *testing.T, script func(*session)) {
	t.Helper()
	testdev.Sweep(t, scenario(t, script))
}

// sweepStandIn is for what the host device lacks.
func sweepStandIn(t *testing.T, lib *standin.Driver, script func(*session)) {
	t.Helper()
	testdev.SweepWith(t, "cuda:0", testdev.Options{Library: lib.Path}, nil, scenario(t, script))
}

// sweepWithTheStandIn is for what the CUDA back end does in a way of its own.
func sweepWithTheStandIn(t *testing.T, script func(*session)) {
	t.Helper()
	t.Run("device", func(t *testing.T) { sweep(t, script) })
	t.Run("standin", func(t *testing.T) { sweepStandIn(t, standin.New(t, standin.Config{}), script) })
}

func noise(size int) []byte { return testkit.Noise(size, rand.Int()) }

func same(value byte, size int) []byte { return bytes.Repeat([]byte{value}, size) }

func (r *session) keep(x gpumem.Tensor) gpumem.Tensor {
	r.atEnd(x.Free)
	return x
}

func (r *session) scribble(x gpumem.Tensor) []byte {
	data := noise(x.Buffer().Len())
	must(x.Buffer().WriterAt(r.Ctx, r.S).WriteAt(data, 0))
	return data
}

func (r *session) holds(s *gpumem.Stream, b gpumem.Buffer, want []byte) error {
	got, err := testdev.ReadAll(r.Ctx, s, b)
	if err != nil {
		return err
	}
	return testkit.Compare(got, want)
}

func expect(right bool, otherwise string) error {
	if !right {
		return errors.New(otherwise)
	}
	return nil
}
