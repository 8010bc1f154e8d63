package safetensors

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/kernels"
)

// converting is the settings that let a tensor on the device differ from the stored one.
type converting struct {
	floatType                dtype.Type // 0 to keep the stored types
	toDestinations, inCorner bool
}

// WithDType loads every float32, float16 and bfloat16 tensor as t, which is one of those three, or zero to convert nothing.
// Tensors of other types stay as they are. The bits are those that PyTorch's Tensor.to gives on a GPU.
//
// A conversion into GPU memory runs one of the library's kernels: see [gpumem.Device.Preload].
func WithDType(t dtype.Type) LoadOption { return func(s *loadSettings) { s.floatType = t } }

// WithConversion lets [Model.LoadInto] convert as [WithDType] does, but to the type of each destination, whatever
// WithDType says. It means nothing to [Model.Load].
func WithConversion() LoadOption { return func(s *loadSettings) { s.toDestinations = true } }

// WithCorners lets a destination of [Model.LoadInto] be larger than its tensor in any dimensions. Each element keeps its
// indexes, and the rest of the destination is left as it is. It means nothing to [Model.Load].
//
// Like a conversion, it may run one of the library's kernels.
func WithCorners() LoadOption { return func(s *loadSettings) { s.inCorner = true } }

const convertibleTypes = "a load converts only among float32, float16 and bfloat16"

func (c converting) checkType() error {
	if c.floatType != 0 && !kernels.Convertible(c.floatType) {
		return fmt.Errorf("cannot convert to %v: %s", c.floatType, convertibleTypes)
	}
	return nil
}

func (c converting) conversionOf(stored dtype.Type) kernels.Conversion {
	return kernels.Conversion{From: stored, To: kernels.ConvertedType(stored, c.floatType)}
}

// loadedSize is the item's bytes once it has been converted.
func (it *item) loadedSize() int { return it.conversion.Written(it.runs.size()) }

// matchType has the item converted to the type of its destination, or says why it cannot be.
func (c converting) matchType(it *item, dst dtype.Type) error {
	switch {
	case dst == it.conversion.To:
		return nil
	case !kernels.Convertible(it.dtype) || !kernels.Convertible(dst):
		return errors.New(convertibleTypes)
	case !c.toDestinations:
		return errors.New("pass WithConversion to convert it")
	}
	it.conversion.To = dst
	return nil
}
