package modelsource

import (
	"fmt"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/kernels"
)

// ParseDType reads the name of a type that a load can convert to. "" gives zero, which converts nothing.
func ParseDType(name string) (dtype.Type, error) {
	if name == "" {
		return 0, nil
	}
	t, err := dtype.Parse(name)
	if err != nil || !kernels.Convertible(t) {
		return 0, fmt.Errorf("a load cannot convert to %.64q; use float32, float16 or bfloat16", name)
	}
	return t, nil
}
