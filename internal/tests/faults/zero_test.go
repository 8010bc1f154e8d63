package faults

import (
	"encoding"
	"reflect"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/hostmap"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/safetensors"
	"github.com/gpumem/gpumem/share"
	"github.com/gpumem/gpumem/trace"
	"github.com/gpumem/gpumem/userbuf"
)

func TestMethodsOfNilAndZeroValuesDoNotPanic(t *testing.T) {
	for _, zero := range []any{
		new(gpumem.Device), new(gpumem.Stream), new(gpumem.Event), new(gpumem.Allocator), new(gpumem.Budget),
		new(gpumem.Graph), new(gpumem.ForeignGraph), new(gpumem.GraphPool), new(gpumem.Module), new(gpumem.Kernel),
		gpumem.Buffer{}, gpumem.Tensor{}, new(cabi.Allocator),
		new(gpumem.OutOfMemoryError), new(gpumem.UnsupportedError), new(group.Group), group.Layout{},
		new(hostmap.Allocator), new(hostmap.Block), new(multicast.Memory), new(nccl.Comm), new(nccl.Registration),
		new(observe.History), new(observe.Log), new(httpfs.FS), new(safetensors.Model), safetensors.Tensors{},
		new(share.Channel), new(share.Client), new(share.Server), new(trace.ParseError), new(trace.Result), new(userbuf.Pool),
		share.Model{}, new(share.Member),
	} {
		of := reflect.TypeOf(zero)
		for method := range of.Methods() {
			callWithZeros(t, method, reflect.ValueOf(zero))
			callWithZeros(t, method, reflect.Zero(of))
		}
	}
}

func callWithZeros(t *testing.T, method reflect.Method, receiver reflect.Value) {
	defer func() {
		if cause := recover(); cause != nil {
			t.Errorf("%v.%s panics: %v", receiver.Type(), method.Name, cause)
		}
	}()
	args := []reflect.Value{receiver}
	for i := 1; i < method.Type.NumIn(); i++ {
		args = append(args, reflect.Zero(method.Type.In(i)))
	}
	call := method.Func.Call
	if method.Type.IsVariadic() {
		call = method.Func.CallSlice
	}
	for _, result := range call(args) {
		if done, ok := result.Interface().(<-chan struct{}); ok {
			select {
			case <-done:
			default:
				t.Errorf("%v.%s would block for ever", receiver.Type(), method.Name)
			}
		}
	}
}

func TestUnmarshalIntoNilIsAnError(t *testing.T) {
	for text, dst := range map[string]encoding.TextUnmarshaler{
		"gpu": (*gpumem.Kind)(nil), "pool": (*gpumem.Strategy)(nil), "int8": (*dtype.Type)(nil),
	} {
		if dst.UnmarshalText([]byte(text)) == nil {
			t.Errorf("a nil %T takes %q", dst, text)
		}
	}
}
