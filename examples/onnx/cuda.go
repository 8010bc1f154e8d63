package main

import (
	"strconv"
	"strings"

	"github.com/gpumem/gpumem"
)

// useCUDA makes a session run every node on the GPU, on our stream. It has not been run with a CUDA build of the engine.
func useCUDA(ort *api, options uintptr, s *gpumem.Stream) error {
	var cuda uintptr
	if err := ort.check(ort.CreateCUDAProviderOptions(&cuda)); err != nil {
		return err
	}
	defer ort.ReleaseCUDAProviderOptions(cuda)
	var keys, values []*byte
	for key, value := range map[string]string{
		"device_id": strconv.Itoa(ordinalOf(s.Device())),
		"use_tf32":  "0", // too coarse for the comparison with Go
	} {
		keys, values = append(keys, cText(key)), append(values, cText(value))
	}
	if err := ort.check(ort.UpdateCUDAProviderOptions(cuda, keys, values, len(keys))); err != nil {
		return err
	}
	// The stream comes second, because the call above resets every option that it is not given.
	if err := ort.check(ort.UpdateCUDAProviderOptionsWithValue(cuda, "user_compute_stream", s.Handle())); err != nil {
		return err
	}
	if err := ort.check(ort.SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda)); err != nil {
		return err
	}
	return ort.check(ort.AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"))
}

func ordinalOf(dev *gpumem.Device) int {
	ordinal, _ := strconv.Atoi(strings.TrimPrefix(dev.Info().Name, "cuda:"))
	return ordinal
}

func cText(text string) *byte { return &append([]byte(text), 0)[0] }
