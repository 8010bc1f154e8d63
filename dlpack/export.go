package dlpack

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// ExportOption is a setting of [Export] or [ExportLegacy].
type ExportOption func(*exportSettings)

type exportSettings struct {
	consumer       Stream
	deviceType     DeviceType
	readOnly       bool
	ignoreReadOnly bool
}

// WithConsumerStream names the stream on which the consumer will use the tensor. It must exist until the deleter has
// run. The default is [Unnamed].
func WithConsumerStream(consumer Stream) ExportOption {
	return func(s *exportSettings) { s.consumer = consumer }
}

// WithDeviceType labels pinned memory as [CPU], or managed memory as [CPU] or [CUDA], for consumers such as PyTorch
// that know no other types. It never copies.
func WithDeviceType(t DeviceType) ExportOption {
	return func(s *exportSettings) { s.deviceType = t }
}

// WithReadOnly exports a writable tensor as a read-only one.
func WithReadOnly() ExportOption {
	return func(s *exportSettings) { s.readOnly = true }
}

// WithoutReadOnlyCheck lets [ExportLegacy] export a read-only tensor, for a consumer that is trusted not to write.
func WithoutReadOnlyCheck() ExportOption {
	return func(s *exportSettings) { s.ignoreReadOnly = true }
}

// Export describes t for a consumer, which sees the results of the work queued on s so far. If the consumer works
// on a stream, that stream is made to wait; if it works on the CPU, Export itself waits.
//
// The export holds the memory as [gpumem.Buffer.Hold] does, so t may be freed at once. The deleter may be called
// from any thread. The memory is reused only after that, and after the work then queued on the consumer's stream.
func Export(ctx context.Context, s *gpumem.Stream, t gpumem.Tensor, opts ...ExportOption) (Versioned, error) {
	settings := settingsFor(t, opts)
	self, err := settings.export(ctx, s, t, func(slot *slot, tensor cTensor) uintptr {
		slot.versioned = cVersioned{major: majorVersion, minor: minorVersion, deleter: sharedDeleter(), tensor: tensor}
		if settings.readOnly {
			slot.versioned.flags = flagReadOnly
		}
		return addressOf(&slot.versioned)
	})
	return Versioned(self), fail("export", err)
}

// ExportLegacy is [Export] for consumers older than DLPack 1.0. Their struct cannot say that a tensor is read-only,
// so such a tensor fails with [gpumem.ErrReadOnly]; see [WithoutReadOnlyCheck].
func ExportLegacy(ctx context.Context, s *gpumem.Stream, t gpumem.Tensor, opts ...ExportOption) (Legacy, error) {
	settings := settingsFor(t, opts)
	if settings.readOnly && !settings.ignoreReadOnly {
		return 0, fail("export", fmt.Errorf("%w, which the legacy struct cannot say; use Export, or WithoutReadOnlyCheck",
			gpumem.ErrReadOnly))
	}
	self, err := settings.export(ctx, s, t, func(slot *slot, tensor cTensor) uintptr {
		slot.legacy = cLegacy{tensor: tensor, deleter: sharedDeleter()}
		return addressOf(&slot.legacy)
	})
	return Legacy(self), fail("export", err)
}

func settingsFor(t gpumem.Tensor, opts []ExportOption) exportSettings {
	settings := exportSettings{readOnly: t.Buffer().ReadOnly()}
	settings.deviceType, _ = DeviceOf(t)
	return callargs.Apply(settings, opts)
}

func (e exportSettings) export(
	ctx context.Context, s *gpumem.Stream, t gpumem.Tensor, wrap func(*slot, cTensor) uintptr,
) (self uintptr, err error) {
	if err := checkPlatform(); err != nil {
		return 0, err
	}
	releaseHold, err := t.Buffer().Hold()
	if err != nil {
		return 0, err
	}
	closeConsumer := func() {}
	release := func() {
		closeConsumer()
		releaseHold()
	}
	defer func() {
		if err != nil {
			release()
		}
	}()

	tensor, err := e.describe(s, t)
	if err != nil {
		return 0, err
	}
	if e.usesStream(t) {
		consumer, done, err := adoptStream(s, e.consumer)
		if err != nil {
			return 0, fmt.Errorf("the consumer's stream: %w", err)
		}
		closeConsumer = done
		if err := handOver(s, consumer, t); err != nil {
			return 0, err
		}
	}
	if e.consumer == Unnamed && e.deviceType != CUDA {
		if err := s.Sync(ctx); err != nil {
			return 0, err
		}
	}
	return exports.add(release, func(slot *slot) uintptr {
		for i, stride := range t.Strides() {
			slot.shape[i], slot.strides[i] = int64(t.Dim(i)), int64(stride)
		}
		tensor.shape, tensor.strides = addressOf(&slot.shape), addressOf(&slot.strides)
		return wrap(slot, tensor)
	})
}

// describe fills in everything but the shape and strides.
func (e exportSettings) describe(s *gpumem.Stream, t gpumem.Tensor) (cTensor, error) {
	addr, err := t.Ptr(s)
	if err != nil {
		return cTensor{}, err
	}
	if allowed := labels(s.Device(), t.Buffer().Kind()); !slices.Contains(allowed, e.deviceType) {
		return cTensor{}, fmt.Errorf("%v can be labelled %v, not %v; Clone it to such memory first", t, allowed, e.deviceType)
	}
	elem, err := encodeType(t.DType())
	device := cDevice{kind: int32(e.deviceType), id: int32(deviceID(s.Device(), e.deviceType))}
	return cTensor{data: addr, device: device, ndim: int32(t.Rank()), dtype: elem}, err
}

// usesStream reports whether the consumer may queue work on the memory, on a stream that gpumem can track.
func (e exportSettings) usesStream(t gpumem.Tensor) bool {
	if e.consumer == Unnamed {
		return labels(t.Buffer().Device(), t.Buffer().Kind())[0] != CPU
	}
	return e.consumer != NoSync
}

// handOver makes the consumer's stream wait for the producer's, and marks t as used on it, so that the memory is not
// reused before the consumer's work ends.
func handOver(producer, consumer *gpumem.Stream, t gpumem.Tensor) error {
	if err := waitStream(producer, consumer); err != nil {
		return err
	}
	_, err := t.Ptr(consumer)
	return err
}

func fail(op string, cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("dlpack: %s: %w", op, cause)
}
