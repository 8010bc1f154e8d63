//go:build linux && cgo

package main

// #include <stdlib.h>
// #include "internal.h"
import "C"

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/modelsource"
	"github.com/gpumem/gpumem/safetensors"
)

// model is an open model, with the C copies of what it has been asked about.
type model struct {
	*modelsource.Model
	options []safetensors.LoadOption
	tensors []safetensors.Info // with the types and sizes that a load gives

	loads       context.Context
	cancelLoads context.CancelFunc

	mu         sync.Mutex
	info       C.gpumem_model_info
	described  map[C.size_t]C.gpumem_tensor_info
	reads      []safetensors.FileRead
	readsTexts map[string]*C.char // so that asking again takes no more memory
	copies     []unsafe.Pointer
}

var models = handles[model]{noun: "model"}

// keep needs m.mu.
func (m *model) keep(data []byte) unsafe.Pointer {
	data = append(data, 0)
	copied := C.CBytes(data)
	m.copies = append(m.copies, copied)
	return copied
}

func (m *model) keepText(text string) *C.char { return (*C.char)(m.keep([]byte(text))) }

//export gpumem_go_model_open
func gpumem_go_model_open(path *C.const_char, in *C.const_model_config, out *C.gpumem_model) C.gpumem_status {
	return call(func() error {
		config, err := readConfig(in)
		if err != nil {
			return err
		}
		return openModel(path, config, out)
	})
}

func openModel(path *C.const_char, config C.gpumem_model_config, out *C.gpumem_model) error {
	if err := errors.Join(required("path", path), required("model", out)); err != nil {
		return err
	}
	m := &model{described: map[C.size_t]C.gpumem_tensor_info{}, readsTexts: map[string]*C.char{}, reads: []safetensors.FileRead{}}
	floatType, err := modelsource.ParseDType(textOf(config.dtype))
	if err != nil {
		return invalid("%w", err)
	}
	m.options = []safetensors.LoadOption{safetensors.WithReads(m.noteReads), safetensors.WithDType(floatType)}
	switch config.direct_io {
	case C.GPUMEM_DIRECT_IO_AUTO:
	case C.GPUMEM_DIRECT_IO_ON, C.GPUMEM_DIRECT_IO_OFF:
		m.options = append(m.options, safetensors.WithDirectIO(config.direct_io == C.GPUMEM_DIRECT_IO_ON))
	default:
		return invalid("config->direct_io is %d, which is no GPUMEM_DIRECT_IO value", config.direct_io)
	}
	headers, err := modelsource.ParseHeaders(textOf(config.headers))
	if err != nil {
		return invalid("%w", err)
	}
	headers = slices.Insert(headers, 0, httpfs.WithToken(textOf(config.token)))
	if m.Model, err = modelsource.Open(context.Background(), textOf(path), textOf(config.variant), headers...); err != nil {
		return err
	}
	for t := range m.All() {
		loaded := kernels.Conversion{From: t.DType, To: kernels.ConvertedType(t.DType, floatType)}
		t.DType, t.Size = loaded.To, loaded.Written(t.Size)
		m.tensors = append(m.tensors, t)
	}
	metadata, _ := json.Marshal(m.Metadata()) // Strings always encode.
	m.info = C.gpumem_model_info{
		tensors: C.size_t(m.Len()), metadata: (*C.char)(m.keep(metadata)), notes: m.keepText(strings.Join(m.Notes(), "\n")), name: m.keepText(m.Name),
	}
	m.loads, m.cancelLoads = context.WithCancel(context.Background())
	*out = models.add(m)
	return nil
}

func (m *model) noteReads(reads []safetensors.FileRead) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.reads = reads
}

//export gpumem_go_model_cancel
func gpumem_go_model_cancel(handle C.gpumem_model) C.gpumem_status {
	return models.with(handle, func(m *model) error {
		m.cancelLoads()
		return nil
	})
}

//export gpumem_go_model_close
func gpumem_go_model_close(handle C.gpumem_model) C.gpumem_status {
	return models.with(handle, func(m *model) error {
		models.remove(m)
		m.mu.Lock()
		defer m.mu.Unlock()
		for _, copied := range m.copies {
			C.free(copied)
		}
		m.copies = nil
		return m.Close()
	})
}

//export gpumem_go_model_describe
func gpumem_go_model_describe(handle C.gpumem_model, out *C.gpumem_model_info) C.gpumem_status {
	return models.with(handle, func(m *model) error {
		m.mu.Lock()
		defer m.mu.Unlock()
		reads, _ := json.Marshal(m.reads) // Strings and numbers always encode.
		if m.readsTexts[string(reads)] == nil {
			m.readsTexts[string(reads)] = m.keepText(string(reads))
		}
		m.info.reads = m.readsTexts[string(reads)]
		return writeSized("info", out, m.info)
	})
}

func (m *model) tensor(index C.size_t) (safetensors.Info, error) {
	if index >= C.size_t(len(m.tensors)) {
		return safetensors.Info{}, invalid("there is no tensor number %d among %d", index, len(m.tensors))
	}
	return m.tensors[index], nil
}

//export gpumem_go_model_tensor
func gpumem_go_model_tensor(handle C.gpumem_model, index C.size_t, out *C.gpumem_tensor_info) C.gpumem_status {
	return models.with(handle, func(m *model) error {
		t, err := m.tensor(index)
		if err != nil {
			return err
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		if _, done := m.described[index]; !done {
			var shape []byte
			for _, extent := range t.Shape {
				shape = binary.NativeEndian.AppendUint64(shape, uint64(extent))
			}
			m.described[index] = C.gpumem_tensor_info{
				name: m.keepText(t.Name), name_length: C.size_t(len(t.Name)), dtype: m.keepText(t.DType.String()),
				ndim: C.size_t(len(t.Shape)), shape: (*C.int64_t)(m.keep(shape)), size: C.size_t(t.Size),
			}
		}
		return writeSized("info", out, m.described[index])
	})
}
