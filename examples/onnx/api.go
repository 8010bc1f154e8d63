package main

import (
	"cmp"
	"fmt"
	"os"
	"reflect"
	"strconv"
	"unsafe"
)

// apiVersion is that of ONNX Runtime 1.23. Later releases only add to the end of its table.
const apiVersion = 23

// status is an OrtStatus, which is 0 after a success. Give each to api.check.
type status uintptr

// api is the part of struct OrtApi that this program calls. A tag is the function's place in that struct.
type api struct {
	version string

	GetErrorMessage func(s status) string `index:"2"`
	ReleaseStatus   func(s status)        `index:"93"`

	CreateEnv           func(logLevel int32, logID string, env *uintptr) status                 `index:"3"`
	ReleaseEnv          func(env uintptr)                                                       `index:"92"`
	CreateMemoryInfo    func(name string, allocator, device, memory int32, out *uintptr) status `index:"68"`
	ReleaseMemoryInfo   func(info uintptr)                                                      `index:"94"`
	RegisterAllocator   func(env uintptr, allocator *ortAllocator) status                       `index:"176"`
	UnregisterAllocator func(env, info uintptr) status                                          `index:"177"`

	CreateSessionOptions   func(options *uintptr) status                                                   `index:"10"`
	AddSessionConfigEntry  func(options uintptr, key, value string) status                                 `index:"130"`
	ReleaseSessionOptions  func(options uintptr)                                                           `index:"100"`
	CreateSessionFromArray func(env uintptr, model []byte, size int, options uintptr, out *uintptr) status `index:"8"`
	ReleaseSession         func(session uintptr)                                                           `index:"95"`

	CreateCUDAProviderOptions  func(cuda *uintptr) status                                 `index:"205"`
	UpdateCUDAProviderOptions  func(cuda uintptr, keys, values []*byte, count int) status `index:"206"`
	ReleaseCUDAProviderOptions func(cuda uintptr)                                         `index:"208"`

	UpdateCUDAProviderOptionsWithValue func(cuda uintptr, key string, value uintptr) status `index:"263"`

	SessionOptionsAppendExecutionProvider_CUDA_V2 func(options, cuda uintptr) status `index:"204"` //nolint:revive // C's name

	CreateTensorWithDataAsOrtValue func(info, data uintptr, size int, shape []int64, rank int, element int32, out *uintptr) status `index:"49"`

	ReleaseValue     func(value uintptr)                                      `index:"96"`
	CreateIoBinding  func(session uintptr, binding *uintptr) status           `index:"134"`
	BindInput        func(binding uintptr, name string, value uintptr) status `index:"136"`
	BindOutput       func(binding uintptr, name string, value uintptr) status `index:"137"`
	ReleaseIoBinding func(binding uintptr)                                    `index:"135"`

	CreateRunOptions       func(options *uintptr) status                  `index:"39"`
	RunOptionsSetTerminate func(options uintptr) status                   `index:"46"`
	ReleaseRunOptions      func(options uintptr)                          `index:"97"`
	RunWithBinding         func(session, options, binding uintptr) status `index:"133"`
}

func loadAPI(library string) (*api, error) {
	// Newer builds for Linux report their use over the network, unless this is set as they start.
	if err := os.Setenv("ORT_DISABLE_TELEMETRY", "1"); err != nil {
		return nil, err
	}
	entry, err := findFunction(cmp.Or(library, "libonnxruntime.so.1"), "OrtGetApiBase")
	if err != nil {
		return nil, fmt.Errorf("load ONNX Runtime: %w; give the path of libonnxruntime.so with -library", err)
	}
	var (
		getBase    func() *struct{ getAPI, getVersion uintptr }
		getAPI     func(version uint32) *uintptr
		getVersion func() string
	)
	bind(&getBase, entry)
	bind(&getAPI, getBase().getAPI)
	bind(&getVersion, getBase().getVersion)

	ort := &api{version: getVersion()}
	table := getAPI(apiVersion)
	if table == nil {
		return nil, fmt.Errorf("this is ONNX Runtime %s; use 1.%d or later", ort.version, apiVersion)
	}
	for field, function := range reflect.ValueOf(ort).Elem().Fields() {
		if index, err := strconv.Atoi(field.Tag.Get("index")); err == nil {
			bind(function.Addr().Interface(), unsafe.Slice(table, index+1)[index])
		}
	}
	return ort, nil
}

func (ort *api) check(s status) error {
	if s == 0 {
		return nil
	}
	defer ort.ReleaseStatus(s)
	return fmt.Errorf("ONNX Runtime: %s", ort.GetErrorMessage(s))
}
