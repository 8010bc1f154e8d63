package callsite

import (
	"fmt"
	"runtime"
	"slices"
	"testing"
)

func lines(stack []uintptr) (out []string) {
	for _, f := range Frames(stack) {
		out = append(out, fmt.Sprint(f.Function, f.Line))
	}
	return out
}

type probe struct{ got, want *[]uintptr }

func callers() []uintptr {
	stack := make([]uintptr, 256)
	return stack[:runtime.Callers(2, stack)]
}

//go:noinline
func (p probe) look() { *p.got, *p.want = Capture(), callers() }

func (p probe) inlined() { p.look() }

func (p probe) nested(depth int) {
	if depth == 0 {
		p.inlined()
		return
	}
	p.nested(depth - 1)
}

func (p probe) deferred(done chan struct{}) {
	defer close(done)
	defer p.inlined()
}

var viaInterface = func(p probe) interface{ look() } { return &p }

func TestCaptureAgreesWithTheRuntime(t *testing.T) {
	for name, call := range map[string]func(probe){
		"inlined":      func(p probe) { p.inlined() },
		"nested":       func(p probe) { p.nested(50) },
		"interface":    func(p probe) { viaInterface(p).look() },
		"method value": func(p probe) { slices.Values([]func(){p.inlined})(func(f func()) bool { f(); return true }) },
		"go and defer": func(p probe) {
			done := make(chan struct{})
			go p.deferred(done)
			<-done
		},
	} {
		p := probe{new([]uintptr), new([]uintptr)}
		call(p)
		if got, want := lines(*p.got), lines(*p.want); len(got) < 2 || !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

func TestDeepStackKeepsItsInnerFrames(t *testing.T) {
	p := probe{new([]uintptr), new([]uintptr)}
	p.nested(10_000)
	if got, want := lines(*p.got), lines(*p.want); len(*p.got) != maxFrames || !slices.Equal(got[:64], want[:64]) {
		t.Errorf("got %q", got)
	}
}

// BenchmarkCapture compares Capture with the plain way, which it is only on platforms that have no assembly.
func BenchmarkCapture(b *testing.B) {
	const depth = 20
	viaRuntime := func() []uintptr {
		var stack [maxFrames]uintptr
		return slices.Clone(stack[:runtime.Callers(2, stack[:])])
	}
	b.Run("Capture", func(b *testing.B) { captureAt(b, depth, Capture) })
	b.Run("runtime.Callers", func(b *testing.B) { captureAt(b, depth, viaRuntime) })
}

func captureAt(b *testing.B, depth int, capture func() []uintptr) {
	if depth > 0 {
		captureAt(b, depth-1, capture)
		return
	}
	for b.Loop() {
		capture()
	}
}
