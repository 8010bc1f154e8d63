package main

import (
	"hash/maphash"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/internal/format/inttable"
	"github.com/gpumem/gpumem/trace"
)

// mostHeldFrames bounds the stacks that stackTallies keeps from being collected, at 40 bytes a frame.
const mostHeldFrames = 1 << 20

// stackTallies adds up allocations by stack. It tells stacks apart by a hash of 64 bits, since a long snapshot's do not
// fit in memory unpacked. The zero value is empty.
type stackTallies struct {
	all       []stackTally // in order of appearance, so that the page is repeatable
	hasStacks bool

	seed       maphash.Seed
	hashes     inttable.Numbering
	held       map[*trace.Stack]int // the indexes of those that were hashed lately
	heldFrames int
}

type stackTally struct {
	report.Tally
	event int // the first that has the stack
}

// of takes an event's stack, which may be nil. Its result lasts until the next call.
func (t *stackTallies) of(stack *trace.Stack, event int) *report.Tally {
	index, ok := t.held[stack]
	if !ok {
		index = t.find(stack, event)
	}
	return &t.all[index].Tally
}

func (t *stackTallies) find(stack *trace.Stack, event int) int {
	if t.held == nil {
		t.seed, t.held = maphash.MakeSeed(), map[*trace.Stack]int{}
	}
	var hash maphash.Hash
	hash.SetSeed(t.seed)
	if stack != nil {
		for _, frame := range stack.Frames {
			maphash.WriteComparable(&hash, frame)
		}
		t.hasStacks, t.heldFrames = true, t.heldFrames+len(stack.Frames)
	}
	index, isNew := t.hashes.Add(hash.Sum64())
	if isNew {
		t.all = append(t.all, stackTally{event: event})
	}
	if t.heldFrames > mostHeldFrames {
		clear(t.held)
		t.heldFrames = 0
	}
	t.held[stack] = index
	return index
}

// usersFrames drops the frames that would make all of a PyTorch program one site: the C++ ones if there are Python
// ones, and then the innermost ones that belong to PyTorch itself.
func usersFrames(stack *trace.Stack) (frames []report.Frame) {
	if stack == nil {
		return nil
	}
	isPython := func(f trace.Frame) bool { return strings.HasSuffix(f.File, ".py") || strings.HasPrefix(f.File, "<") }
	onlyPython := slices.ContainsFunc(stack.Frames, isPython)
	for _, f := range stack.Frames {
		if isPython(f) || !onlyPython {
			frames = append(frames, report.Frame{Function: f.Function, File: f.File, Line: f.Line})
		}
	}
	return frames[max(slices.IndexFunc(frames, isOutsideTorch), 0):]
}

func isOutsideTorch(f report.Frame) bool {
	for _, namespace := range []string{"torch::unwind::", "torch::CapturedTraceback", "torch::cuda::", "c10::", "at::detail::"} {
		if strings.HasPrefix(f.Function, namespace) {
			return false
		}
	}
	return !strings.Contains(f.File, "-packages/torch/") && !strings.Contains(f.File, `-packages\torch\`)
}
