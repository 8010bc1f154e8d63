package trace

import (
	"encoding/binary"

	"github.com/gpumem/gpumem/internal/format/pickle"
)

// Stack is the calls that led to an allocation. Events with the same calls share one, so its address can key a map.
type Stack struct {
	Frames []Frame // the innermost first

	_ struct{}
}

// Frame is one call. Whatever the file does not give is zero.
type Frame struct {
	_ struct{} // first, where it adds no padding

	Function string
	File     string
	Line     int
}

// What is kept of a stack's innermost frames, and of each name in them.
const (
	mostFrames    = 1024
	mostNameBytes = 4096
)

// A stackTable makes one Stack of all the lists of frames that are equal.
type stackTable struct {
	data       *pickle.Data
	byList     map[pickle.Value]*Stack // so that a list is walked once, however often it is used
	byFrames   map[string]*Stack       // by the frames' numbers
	byDict     map[pickle.Value]uint32
	numbers    map[frameKey]uint32
	frames     []Frame // by number
	key        []byte
	framesLeft int // of the limit on all stacks together; negative once it is exceeded
}

// A frameKey identifies a frame by the handles of its interned strings, which are quick to hash however long those are.
type frameKey struct {
	function, file pickle.Value
	line           int
}

func newStackTable(data *pickle.Data, framesLeft int) stackTable {
	return stackTable{
		data: data, framesLeft: framesLeft, byList: map[pickle.Value]*Stack{}, byFrames: map[string]*Stack{},
		byDict: map[pickle.Value]uint32{}, numbers: map[frameKey]uint32{},
	}
}

// lookUp gives nil if list has no frames. A replay needs none, so a malformed frame is blank and not an error.
func (t *stackTable) lookUp(list pickle.Value) *Stack {
	dicts := t.data.Items(list)
	if len(dicts) == 0 || t.framesLeft < 0 {
		return nil
	}
	if stack := t.byList[list]; stack != nil {
		return stack
	}
	dicts = dicts[:min(len(dicts), mostFrames)]
	t.key = t.key[:0]
	for _, dict := range dicts {
		t.key = binary.LittleEndian.AppendUint32(t.key, t.number(dict))
	}
	stack := t.byFrames[string(t.key)]
	if stack == nil {
		t.framesLeft -= len(dicts)
		stack = &Stack{Frames: make([]Frame, len(dicts))}
		for i, dict := range dicts {
			stack.Frames[i] = t.frames[t.number(dict)]
		}
		t.byFrames[string(t.key)] = stack
	}
	t.byList[list] = stack
	return stack
}

func (t *stackTable) number(dict pickle.Value) uint32 {
	if number, ok := t.byDict[dict]; ok {
		return number
	}
	line, _ := t.data.Int(t.data.Get(dict, "line"))
	key := frameKey{function: t.data.Get(dict, "name"), file: t.data.Get(dict, "filename"), line: int(line)}
	number, ok := t.numbers[key]
	if !ok {
		number = uint32(len(t.frames))
		t.numbers[key] = number
		t.frames = append(t.frames, Frame{Function: t.name(key.function), File: t.name(key.file), Line: key.line})
	}
	t.byDict[dict] = number
	return number
}

func (t *stackTable) name(v pickle.Value) string {
	text := t.data.Text(v)
	return text[:min(len(text), mostNameBytes)]
}
