package trace

import (
	"encoding/binary"
	"hash/maphash"

	"github.com/gpumem/gpumem/internal/format/inttable"
	"github.com/gpumem/gpumem/internal/format/pickle"
)

// What is kept of a stack's innermost frames, and of each name in them.
const (
	mostFrames    = 1024
	mostNameBytes = 4096
)

// A stackReader makes one packed stack of all of a snapshot's lists of frames that are equal.
type stackReader struct {
	data       *pickle.Data
	packed     *packedStacks
	framesLeft int // of the limit on all stacks together; negative once it is exceeded

	stacks, frames, names inttable.Numbering

	// These spare walking again what a pickle shares.
	byList recent[*pickle.Value, stackID] // by the first item, which equal lists share
	byDict recent[pickle.Value, uint32]

	key []byte // the rows of a stack's frames
}

// recent is a map that starts afresh when it is full.
type recent[K comparable, V any] map[K]V

func (r recent[K, V]) put(key K, value V) {
	if len(r) == 1<<17 {
		clear(r)
	}
	r[key] = value
}

var hashSeed = maphash.MakeSeed()

func newStackReader(data *pickle.Data, framesLeft int) *stackReader {
	return &stackReader{
		data: data, packed: new(packedStacks), framesLeft: framesLeft,
		byList: recent[*pickle.Value, stackID]{}, byDict: recent[pickle.Value, uint32]{},
	}
}

// lookUp gives 0 if list has no frames. A replay needs none, so a malformed frame is blank and not an error.
func (r *stackReader) lookUp(list pickle.Value) stackID {
	dicts := r.data.Items(list)
	if len(dicts) == 0 || r.framesLeft < 0 {
		return 0
	}
	id, ok := r.byList[&dicts[0]]
	if !ok {
		id = r.addStack(dicts[:min(len(dicts), mostFrames)])
		r.byList.put(&dicts[0], id)
	}
	return id
}

func (r *stackReader) addStack(dicts []pickle.Value) stackID {
	r.key = r.key[:0]
	for _, dict := range dicts {
		r.key = binary.LittleEndian.AppendUint32(r.key, r.addFrame(dict))
	}
	calls := &r.packed.calls
	call := func(i int) uint64 { return uint64(binary.LittleEndian.Uint32(r.key[4*i:])) }
	number, isNew := r.stacks.AddHashed(maphash.Bytes(hashSeed, r.key)>>32, func(number int) bool {
		first, end := r.packed.span(stackID(number + 1))
		same := end-first == len(dicts)
		for i := 0; same && i < len(dicts); i++ {
			same = calls.At(first+i, 0) == call(i)
		}
		return same
	})
	if isNew {
		r.framesLeft -= len(dicts)
		for i := range dicts {
			calls.Append(call(i))
		}
		r.packed.ends.Append(uint64(calls.Len()))
	}
	return stackID(number + 1)
}

// addFrame returns the frame's row.
func (r *stackReader) addFrame(dict pickle.Value) uint32 {
	if row, ok := r.byDict[dict]; ok {
		return row
	}
	line, _ := r.data.Int(r.data.Get(dict, "line"))
	frame, frames := [...]uint64{r.addName(r.data.Get(dict, "name")), r.addName(r.data.Get(dict, "filename")), line}, &r.packed.frames
	row, isNew := r.frames.AddHashed(maphash.Comparable(hashSeed, frame)>>32, func(row int) bool {
		return frame == [...]uint64{frames.At(row, 0), frames.At(row, 1), frames.At(row, 2)}
	})
	if isNew {
		frames.Append(frame[:]...)
	}
	r.byDict.put(dict, uint32(row))
	return uint32(row)
}

// addName goes by the handle of the interned string, which is quick to hash however long that is.
func (r *stackReader) addName(name pickle.Value) uint64 {
	index, isNew := r.names.Add(uint64(name))
	if isNew {
		text := r.data.Text(name)
		r.packed.names = append(r.packed.names, text[:min(len(text), mostNameBytes)])
	}
	return uint64(index)
}
