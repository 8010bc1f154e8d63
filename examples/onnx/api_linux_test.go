package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unsafe"

	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// The C compiler checks the declarations. It is the only check of the functions for CUDA.
func TestDeclarationsMatchTheHeader(t *testing.T) {
	library := findLibrary(t)
	header := filepath.Join(filepath.Dir(library), "../include/onnxruntime/core/session/onnxruntime_c_api.h")
	if _, err := os.Stat(header); err != nil {
		testkit.SkipUnlessRequired(t, requireRuntime, "%s came without its header: %v", library, err)
	}
	var program strings.Builder
	expect := func(format string, args ...any) {
		fmt.Fprintf(&program, "static_assert(%s);\n", fmt.Sprintf(format, args...))
	}
	program.WriteString(`#include <cstddef>
template <class R, class... A> constexpr bool takes(R (*)(A...), std::initializer_list<size_t> sizes) {
	auto size = sizes.begin();
	return sizeof...(A) == sizes.size() && ((sizeof(A) == *size++) && ...);
}
constexpr OrtApi api{};
`)
	for field := range reflect.TypeFor[api]().Fields() {
		if field.Type.Kind() != reflect.Func {
			continue
		}
		var sizes []string
		for parameter := range field.Type.Ins() {
			if kind := parameter.Kind(); kind == reflect.String || kind == reflect.Slice {
				parameter = reflect.TypeFor[uintptr]()
			}
			sizes = append(sizes, fmt.Sprint(parameter.Size()))
		}
		expect("offsetof(OrtApi, %s) == %s * sizeof(void *)", field.Name, field.Tag.Get("index"))
		expect("takes(api.%s, {%s})", field.Name, strings.Join(sizes, ", "))
	}
	var a ortAllocator
	for name, offset := range map[string]uintptr{
		"Alloc": unsafe.Offsetof(a.alloc), "Free": unsafe.Offsetof(a.free), "Info": unsafe.Offsetof(a.info),
	} {
		expect("offsetof(OrtAllocator, %s) == %d", name, offset)
	}
	expect("offsetof(OrtAllocator, AllocOnStream) + sizeof(void *) == %d", unsafe.Sizeof(a))
	expect("ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT == %d", onnxFloat)

	compile := exec.CommandContext(t.Context(), "g++", "-std=c++17", "-fsyntax-only", "-include", header,
		"-include", "initializer_list", "-x", "c++", "-")
	if compile.Err != nil {
		testkit.SkipUnlessRequired(t, requireRuntime, "this test needs a C++ compiler: %v", compile.Err)
	}
	compile.Stdin = strings.NewReader(program.String())
	if output, err := compile.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s\n%s", err, output, &program)
	}
}
