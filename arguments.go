package gpumem

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"reflect"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ops"
)

func addArgument(list *ops.Arguments, arg any) error {
	switch arg := arg.(type) {
	case nil:
		return errors.New("it is nil; pass uintptr(0) for a null pointer")
	case Buffer:
		return list.AddBuffer(arg.core())
	case Tensor:
		if !arg.elem.Valid() {
			return errNoTensor
		}
		return list.AddBuffer(arg.buf.core())
	}
	value := reflect.ValueOf(arg)
	size := int(value.Type().Size())
	if size == 0 || size > driver.MaxArgBytes {
		return fmt.Errorf("%v has %d bytes, and a value must have from 1 to %d", value.Type(), size, driver.MaxArgBytes)
	}
	return encodeValue(list.AddValue(size), value)
}

// encodeValue writes v at the start of dst as it lies in memory, and refuses what would mean nothing to a kernel.
func encodeValue(dst []byte, v reflect.Value) error {
	switch t := v.Type(); t.Kind() {
	case reflect.Bool:
		if v.Bool() {
			dst[0] = 1
		}
	case reflect.Int8, reflect.Int16, reflect.Int32, reflect.Int64:
		putBits(dst[:t.Size()], uint64(v.Int()))
	case reflect.Uint8, reflect.Uint16, reflect.Uint32, reflect.Uint64, reflect.Uintptr:
		putBits(dst[:t.Size()], v.Uint())
	case reflect.Float32, reflect.Float64:
		putFloat(dst[:t.Size()], v.Float())
	case reflect.Complex64, reflect.Complex128:
		putFloat(dst[:t.Size()/2], real(v.Complex()))
		putFloat(dst[t.Size()/2:t.Size()], imag(v.Complex()))
	case reflect.Array:
		for i := range v.Len() {
			if err := encodeValue(dst[i*int(t.Elem().Size()):], v.Index(i)); err != nil {
				return err
			}
		}
	case reflect.Struct:
		return encodeStruct(dst, v)
	case reflect.Int, reflect.Uint:
		return fmt.Errorf("%v does not say its size; convert it to the kernel's type: int32 for int, uint32 for unsigned, uint64 for size_t", t)
	default:
		return fmt.Errorf("%v refers to Go memory, which a kernel cannot reach; upload the data and pass its Buffer or Tensor, "+
			"or pass a struct or an array by value", t)
	}
	return nil
}

func encodeStruct(dst []byte, v reflect.Value) error {
	t := v.Type()
	if t == reflect.TypeFor[Buffer]() || t == reflect.TypeFor[Tensor]() {
		return fmt.Errorf("a %v cannot be part of a value; pass it as an argument of its own, or store its Ptr in a uintptr", t)
	}
	for i := range v.NumField() {
		field := t.Field(i)
		if err := encodeValue(dst[field.Offset:], v.Field(i)); err != nil {
			return fmt.Errorf("field %s: %w", field.Name, err)
		}
	}
	return nil
}

func putBits(dst []byte, bits uint64) {
	var word [8]byte
	binary.LittleEndian.PutUint64(word[:], bits)
	copy(dst, word[:])
}

func putFloat(dst []byte, value float64) {
	if len(dst) == 4 {
		putBits(dst, uint64(math.Float32bits(float32(value))))
	} else {
		putBits(dst, math.Float64bits(value))
	}
}
