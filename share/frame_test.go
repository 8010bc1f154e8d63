package share

import (
	"bytes"
	"encoding/binary"
	"testing"
	"testing/iotest"
)

func FuzzReadFrame(f *testing.F) {
	const limit = 512
	for _, message := range []any{
		request{Op: opHello, Version: version},
		request{Op: opTake, Names: []string{"a", "名"}, Leases: []uint64{1 << 63}},
		reply{More: true, Chunks: []chunkInfo{{ID: 2, Size: 4096}}, Tensors: []tensorInfo{{Name: "a", Shape: []int{2}}}},
		reply{Error: &refusal{codeDenied, "no"}, Channel: pageLayout{Size: 4096, Signal: 128}},
	} {
		frame, err := encodeFrame(message)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(append(frame, frame...))
		f.Add(frame[:len(frame)-1])
	}
	f.Add([]byte("\xff\xff\xff\xff{}"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, message := range []any{new(request), new(reply)} {
			source := bytes.NewReader(data)
			err := readFrame(iotest.HalfReader(source), limit, message)
			consumed := len(data) - source.Len()
			if consumed > lengthSize+limit {
				t.Fatalf("read %d bytes under a limit of %d", consumed, limit)
			}
			if err != nil {
				continue
			}
			if want := lengthSize + int(binary.LittleEndian.Uint32(data)); consumed != want {
				t.Fatalf("read %d bytes of a frame of %d", consumed, want)
			}
			again, err := encodeFrame(message)
			if err == nil {
				err = readFrame(bytes.NewReader(again), maxFrame, message)
			}
			if err != nil {
				t.Fatalf("%+v does not survive another trip: %v", message, err)
			}
		}
	})
}
