package trace

import (
	"sync"
	"weak"

	"github.com/gpumem/gpumem/internal/format/inttable"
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

// A stackID counts the distinct stacks of a trace from 1. The zero one stands for no stack.
type stackID uint32

// packedStacks holds stacks in a few bytes a frame, where a Stack takes 40.
type packedStacks struct {
	names  []string
	frames inttable.Table // the distinct ones: function and file as indexes in names, and line
	calls  inttable.Table // the rows of frames, for one stack after another
	ends   inttable.Table // of each stack in calls

	mu sync.Mutex
	// A Stack keeps its address for as long as anyone could compare it, and takes no room after that.
	unpacked []weak.Pointer[Stack]
}

// span gives the rows of calls that make up a stack.
func (p *packedStacks) span(id stackID) (first, end int) {
	if id > 1 {
		first = int(p.ends.At(int(id)-2, 0))
	}
	return first, int(p.ends.At(int(id)-1, 0))
}

func (p *packedStacks) at(id stackID) *Stack {
	if id == 0 {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.unpacked == nil {
		p.unpacked = make([]weak.Pointer[Stack], p.ends.Len())
	}
	stack := p.unpacked[id-1].Value()
	if stack == nil {
		stack = p.unpack(id)
		p.unpacked[id-1] = weak.Make(stack)
	}
	return stack
}

func (p *packedStacks) unpack(id stackID) *Stack {
	first, end := p.span(id)
	frames := make([]Frame, end-first)
	for i := range frames {
		row := int(p.calls.At(first+i, 0))
		frames[i] = Frame{Function: p.names[p.frames.At(row, 0)], File: p.names[p.frames.At(row, 1)], Line: int(p.frames.At(row, 2))}
	}
	return &Stack{Frames: frames}
}
