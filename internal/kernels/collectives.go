package kernels

import (
	_ "embed" // for the PTX
	"maps"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
)

var (
	//go:embed portable.ptx
	portablePTX string
	//go:embed hopper.ptx
	hopperPTX string
)

// Collectives are the kernels between ranks, for one generation of GPUs. All generations give the same bits.
type Collectives struct {
	twoShot, oneShot, norm, deepNorm map[dtype.Type]*Kernel
	spread, barrier                  *Kernel
	post, await, trap                *Kernel
}

// These are made on demand, so that a program with no collectives does not link their PTX.
var (
	defining         sync.Once
	portable, hopper *Collectives
)

func defineGenerations() {
	portable, hopper = defineCollectives(&source{"portable", portablePTX}), defineCollectives(&source{"hopper", hopperPTX})
}

// Portable loads on every GPU, and cannot use a switch.
func Portable() *Collectives {
	defining.Do(defineGenerations)
	return portable
}

// Hopper needs compute capability 9.0 and a driver for CUDA 12.2.
func Hopper() *Collectives {
	defining.Do(defineGenerations)
	return hopper
}

func defineCollectives(s *source) *Collectives {
	c := &Collectives{
		twoShot: map[dtype.Type]*Kernel{}, oneShot: map[dtype.Type]*Kernel{}, norm: map[dtype.Type]*Kernel{}, deepNorm: map[dtype.Type]*Kernel{},
		spread:  s.define("spread", rangeParams+2, spreadTwin),
		barrier: s.define("barrier", 1+barrierParams, barrierTwin),
		post:    s.define("post_count", counterParams, postTwin),
		await:   s.define("await_count", counterParams+1, awaitTwin),
		trap:    s.define("trap_if_set", 1, trapTwin),
	}
	for _, f := range formats {
		c.twoShot[f.elem] = s.define("sum_two_shot_"+f.suffix, rangeParams, f.twoShotTwin)
		c.oneShot[f.elem] = s.define("sum_one_shot_"+f.suffix, rangeParams, f.oneShotTwin)
		if f.elem != dtype.Float32 {
			c.norm[f.elem] = s.define("norm_"+f.suffix, normParams, f.normTwin)
			c.deepNorm[f.elem] = s.define("norm_deep_"+f.suffix, normParams, f.normTwin)
		}
	}
	return c
}

// All lists the generation's kernels.
func (c *Collectives) All() []*Kernel {
	list := []*Kernel{c.spread, c.barrier, c.post, c.await, c.trap}
	for _, byType := range []map[dtype.Type]*Kernel{c.twoShot, c.oneShot, c.norm, c.deepNorm} {
		list = slices.AppendSeq(list, maps.Values(byType))
	}
	return list
}

// Call is a kernel with its shape and arguments. It is a value, so that making one leaves no garbage.
type Call struct {
	Kernel *Kernel
	Shape  driver.Shape
	words  [normParams]uint64
	count  int
}

// Args is valid as long as c.
func (c *Call) Args() []uint64 { return c.words[:c.count] }

func (c *Call) add(words ...uint64) { c.count += copy(c.words[c.count:], words) }

func wordOf(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

// argReader reads a twin's arguments in order.
type argReader struct {
	args *driver.Args
	next int
}

func (r *argReader) word() uint64 {
	r.next++
	return r.args.Word(r.next - 1)
}

func (r *argReader) int() int { return int(r.word()) }

func (r *argReader) addr() uintptr { return uintptr(r.word()) }
