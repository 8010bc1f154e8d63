package gpumem

import (
	"context"
	"encoding/binary"
	"fmt"
	"unsafe"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/ops"
)

// Upload copies src into dst in the order of s, and is done with src when it returns, cancelled or not. It does not
// wait for the copy to land. After an error, some of dst may have been written.
//
// T is dst's element type, with one value for each element, or it is byte, which moves a tensor of any type.
func Upload[T dtype.Element](ctx context.Context, s *Stream, dst Tensor, src []T) error {
	err := checkSlice[T](dst, len(src))
	if err == nil {
		err = ops.Upload(ctx, dst.buf.core(), s.core(), bytesOf(src))
	}
	return fail("upload", err)
}

// Download waits for the work queued on s and copies src into dst. It is done with dst when it returns, cancelled or
// not. T is as for [Upload].
func Download[T dtype.Element](ctx context.Context, s *Stream, dst []T, src Tensor) error {
	err := checkSlice[T](src, len(dst))
	if err == nil {
		err = ops.Download(ctx, src.buf.core(), s.core(), bytesOf(dst))
	}
	return fail("download", err)
}

// Values is the tensor's own memory as a slice, with the limits of [Buffer.Bytes]. T is as for [Upload]. For input with
// no extra copy, write the values of a [Pinned] tensor, queue [Tensor.CopyFrom] of it, and free it at once.
func Values[T dtype.Element](t Tensor) ([]T, error) {
	count, err := sliceLen[T](t)
	if err != nil {
		return nil, fail("values", err)
	}
	data, err := t.buf.core().Bytes()
	if err != nil {
		return nil, fail("values", err)
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), count), nil
}

// Fill queues setting every element of t to value. If T is byte, it sets every byte of a tensor of any type. A constant
// needs its type: Fill(s, t, float32(1)).
func Fill[T dtype.Element](s *Stream, t Tensor, value T) error {
	if _, err := sliceLen[T](t); err != nil {
		return fail("fill", err)
	}
	var word [8]byte
	width := copy(word[:], bytesOf([]T{value}))
	return fail("fill", ops.Fill(t.buf.core(), s.core(), binary.LittleEndian.Uint64(word[:]), width))
}

// sliceLen is the length of a []T that covers t.
func sliceLen[T dtype.Element](t Tensor) (int, error) {
	switch elem := dtype.Of[T](); {
	case !t.elem.Valid():
		return 0, errNoTensor
	case elem == t.elem:
		return t.Len(), nil
	case elem == dtype.Uint8:
		return t.buf.Len(), nil
	default:
		return 0, fmt.Errorf("the tensor holds %v, not %v; use its own type, or bytes", t.elem, elem)
	}
}

func checkSlice[T dtype.Element](t Tensor, length int) error {
	want, err := sliceLen[T](t)
	if err == nil && length != want {
		err = fmt.Errorf("the slice has length %d, and %v %s needs %d", length, t.elem, spell(t.shape.dims()), want)
	}
	return err
}

func bytesOf[T dtype.Element](values []T) []byte {
	var one T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(one)))
}
