package dlpack

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"unsafe"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

// The C compiler judges our constants and layouts against the header that $DLPACK_INCLUDE/dlpack holds.
func TestABIMatchesTheHeader(t *testing.T) {
	folder := os.Getenv("DLPACK_INCLUDE")
	if folder == "" {
		t.Skip("set DLPACK_INCLUDE to the folder that holds dlpack/dlpack.h")
	}
	var (
		tensor    cTensor
		versioned cVersioned
		legacy    cLegacy
	)
	facts := map[string]any{
		"DLPACK_MAJOR_VERSION": majorVersion, "DLPACK_MINOR_VERSION >= 3 ? 3 : 0": minorVersion,
		"DLPACK_FLAG_BITMASK_READ_ONLY": flagReadOnly, "DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED": flagPadded,
		"kDLCPU": CPU, "kDLCUDA": CUDA, "kDLCUDAHost": CUDAHost, "kDLCUDAManaged": CUDAManaged,

		"sizeof(DLTensor)":                unsafe.Sizeof(tensor),
		"offsetof(DLTensor, data)":        unsafe.Offsetof(tensor.data),
		"offsetof(DLTensor, device)":      unsafe.Offsetof(tensor.device),
		"offsetof(DLTensor, ndim)":        unsafe.Offsetof(tensor.ndim),
		"offsetof(DLTensor, dtype)":       unsafe.Offsetof(tensor.dtype),
		"offsetof(DLTensor, shape)":       unsafe.Offsetof(tensor.shape),
		"offsetof(DLTensor, strides)":     unsafe.Offsetof(tensor.strides),
		"offsetof(DLTensor, byte_offset)": unsafe.Offsetof(tensor.byteOffset),
		"offsetof(DLDevice, device_id)":   unsafe.Offsetof(tensor.device.id),
		"offsetof(DLDataType, bits)":      unsafe.Offsetof(tensor.dtype.bits),
		"offsetof(DLDataType, lanes)":     unsafe.Offsetof(tensor.dtype.lanes),

		"sizeof(DLManagedTensorVersioned)":                  unsafe.Sizeof(versioned),
		"offsetof(DLManagedTensorVersioned, version.minor)": unsafe.Offsetof(versioned.minor),
		"offsetof(DLManagedTensorVersioned, deleter)":       unsafe.Offsetof(versioned.deleter),
		"offsetof(DLManagedTensorVersioned, flags)":         unsafe.Offsetof(versioned.flags),
		"offsetof(DLManagedTensorVersioned, dl_tensor)":     unsafe.Offsetof(versioned.tensor),

		"sizeof(DLManagedTensor)":              unsafe.Sizeof(legacy),
		"offsetof(DLManagedTensor, dl_tensor)": unsafe.Offsetof(legacy.tensor),
		"offsetof(DLManagedTensor, deleter)":   unsafe.Offsetof(legacy.deleter),
	}
	source := fmt.Sprintf("#include %q\n", must.Get(filepath.Abs(filepath.Join(folder, "dlpack/dlpack.h"))))
	assert := func(expression string, want any) {
		source += fmt.Sprintf("_Static_assert((%s) == %d, %[1]q);\n", expression, want)
	}
	for expression, want := range facts {
		assert(expression, want)
	}
	families := map[string]string{
		"int": "Int", "uint": "UInt", "float": "Float", "bfloat": "Bfloat", "complex": "Complex", "bool": "Bool",
	}
	for elem := dtype.Bool; elem.Valid(); elem++ {
		name, plain := families[strings.TrimRight(elem.String(), "0123456789")]
		if !plain {
			name = "F" + elem.String()[1:]
		}
		assert("kDL"+name, must.Get(encodeType(elem)).code)
	}
	standin.Build(t, fstest.MapFS{"abi.c": {Data: []byte(source)}})
}
