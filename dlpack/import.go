package dlpack

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// ImportOption is a setting of [Import] or [ImportLegacy].
type ImportOption func(*importSettings)

type importSettings struct {
	producer Stream
}

// WithProducerStream makes the importing stream wait for the work queued on the producer's. That is not needed if the
// producer was given [StreamOf], or has finished. Here [Unnamed] is the legacy default stream, like CUDA's handle 0.
func WithProducerStream(producer Stream) ImportOption {
	return func(s *importSettings) { s.producer = producer }
}

var errNoStruct = errors.New("the struct's address is 0")

// Import makes a tensor of a producer's memory, for use on s. It must be contiguous, and in memory of s's device or of
// the CPU.
//
// Import takes charge of m even when it fails, and calls the deleter exactly once: at the failure, or on any
// goroutine once the tensor's last owner has freed it and the work queued on it has finished.
func Import(s *gpumem.Stream, m Versioned, opts ...ImportOption) (gpumem.Tensor, error) {
	if m == 0 {
		return gpumem.Tensor{}, fail("import", errNoStruct)
	}
	// The rest of a struct of another version may not even exist.
	if version := *at[[2]uint32](uintptr(m)); version[0] != majorVersion {
		m.Delete()
		return gpumem.Tensor{}, fail("import", fmt.Errorf("the struct is of DLPack %d.%d, and gpumem reads %d.x; ask the producer for that: %w",
			version[0], version[1], majorVersion, errors.ErrUnsupported))
	}
	c := at[cVersioned](uintptr(m))
	t, err := adopt(s, c.tensor, c.flags, m.Delete, opts)
	return t, fail("import", err)
}

// ImportLegacy is [Import] for producers older than DLPack 1.0.
func ImportLegacy(s *gpumem.Stream, m Legacy, opts ...ImportOption) (gpumem.Tensor, error) {
	if m == 0 {
		return gpumem.Tensor{}, fail("import", errNoStruct)
	}
	t, err := adopt(s, at[cLegacy](uintptr(m)).tensor, 0, m.Delete, opts)
	return t, fail("import", err)
}

func adopt(s *gpumem.Stream, c cTensor, flags uint64, deleter func(), opts []ImportOption) (gpumem.Tensor, error) {
	layout, b, err := wrap(s, c, flags, deleter)
	if err != nil {
		deleter()
		return gpumem.Tensor{}, err
	}
	t, err := gpumem.AsTensor(b, layout.elem, layout.dims...)
	if err == nil {
		err = checkLabel(b, DeviceType(c.device.kind))
	}
	if err == nil {
		err = awaitProducer(s, opts)
	}
	if err != nil {
		return gpumem.Tensor{}, errors.Join(err, b.Free())
	}
	return t, nil
}

// wrap makes a buffer of the producer's memory, which calls deleter when it is freed. If wrap fails, the caller must.
func wrap(s *gpumem.Stream, c cTensor, flags uint64, deleter func()) (layout, gpumem.Buffer, error) {
	if err := errors.Join(checkPlatform(), (*core.Stream)(s).Check()); err != nil {
		return layout{}, gpumem.Buffer{}, err
	}
	kind, err := claimedKind(s.Device(), c.device)
	if err != nil {
		return layout{}, gpumem.Buffer{}, err
	}
	l, err := readLayout(c, flags)
	if err != nil {
		return layout{}, gpumem.Buffer{}, err
	}
	opts := []gpumem.WrapOption{gpumem.WithRelease(deleter)}
	if l.size == 0 {
		opts = append(opts, gpumem.WithKind(kind)) // an empty tensor has no address to ask the driver about
	}
	if flags&flagReadOnly != 0 {
		opts = append(opts, gpumem.WithReadOnly())
	}
	b, err := s.Device().Wrap(l.addr, l.size, opts...)
	return l, b, err
}

// checkLabel refuses a device type that does not match the memory, such as CPU for a GPU address, whose use would crash.
func checkLabel(b gpumem.Buffer, label DeviceType) error {
	if isCUDA(b.Device()) && !slices.Contains(labels(b.Device(), b.Kind()), label) {
		return fmt.Errorf("the tensor is labelled %v, but its address is %v memory", label, b.Kind())
	}
	return nil
}

func awaitProducer(s *gpumem.Stream, opts []ImportOption) error {
	settings := callargs.Apply(importSettings{producer: NoSync}, opts)
	if settings.producer == NoSync {
		return nil
	}
	producer, done, err := adoptStream(s, settings.producer)
	if err != nil {
		return fmt.Errorf("the producer's stream: %w", err)
	}
	defer done()
	return waitStream(producer, s)
}
