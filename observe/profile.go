package observe

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/callsite"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// defaultSampleRate is high because taking a sample costs as much as twenty unsampled calls, and a model's buffers
// average tens of MiB.
const defaultSampleRate = 2 * bytesize.GiB

// ProfileConfig holds the settings of [StartProfile].
type ProfileConfig struct {
	// SampleRate is the mean number of bytes allocated between samples, like [runtime.MemProfileRate]: 1 records
	// every allocation, and 0 means the default of 2 GiB. Whatever the rate, an allocation is recorded if it takes its
	// stream's use of the allocator to a new high, so weights, caches and leaks that grow are not missed.
	SampleRate int

	_ [0]func()
}

// Profile attributes live and cumulative allocations to call stacks. Its figures are unbiased estimates, and exact
// at a sample rate of 1.
type Profile struct {
	device  string
	rate    int
	started time.Time
	detach  func()

	mu      sync.Mutex
	origins map[originKey]*origin
	held    map[holder]*tally
}

// origin is a stack as it was captured, with the library's frames, and the allocator that it called.
type origin struct {
	allocator string
	kind      gpumem.Kind
	frames    func() []runtime.Frame
	allocated tally
}

type originKey struct {
	stack, allocator string
	kind             gpumem.Kind
}

// holder is the key of live bytes: an origin and one allocator, since several allocators may have the same name.
type holder struct {
	*origin
	from *core.Allocator
}

type tally struct {
	samples        int64
	objects, bytes float64
}

func (t *tally) add(other tally) {
	t.samples += other.samples
	t.objects += other.objects
	t.bytes += other.bytes
}

// StartProfile starts profiling every allocator of dev. Until [Profile.Close], out-of-memory errors and the leak
// reports of Close name the call sites that hold the most. Buffers that are already live are counted with no stack.
func StartProfile(dev *gpumem.Device, config ProfileConfig) (*Profile, error) {
	if config.SampleRate < 0 {
		return nil, fmt.Errorf("observe: start a profile: the sample rate %d is negative; use 1 for every allocation", config.SampleRate)
	}
	p := &Profile{
		device: dev.String(), rate: cmp.Or(config.SampleRate, defaultSampleRate), started: time.Now(),
		origins: map[originKey]*origin{}, held: map[holder]*tally{},
	}
	observer := core.Observer{Stacks: true, See: p.onChange, Holders: p.describeHolders}
	if p.rate > 1 {
		observer.SampleRate = p.rate
	}
	var err error
	if p.detach, err = (*core.Device)(dev).Observe(observer); err != nil {
		return nil, fmt.Errorf("observe: start a profile: %w", err)
	}
	return p, nil
}

// Close ends the profiling. The profile keeps the figures of that moment, and can still be read and served.
func (p *Profile) Close() error {
	if p != nil && p.detach != nil {
		p.detach()
	}
	return nil
}

func (p *Profile) onChange(c core.Change) {
	b := c.Allocation
	sample := tally{1, b.Weight, b.Weight * float64(b.Size)}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch c.Op {
	case core.Allocated, core.Found:
		o := p.originOf(b)
		o.allocated.add(sample)
		b.Tag = o
		p.addHeld(holder{o, b.Allocator}, sample)
	case core.Freed:
		o, _ := b.Tag.(*origin)
		p.addHeld(holder{o, b.Allocator}, tally{-1, -sample.objects, -sample.bytes})
	case core.Failed:
	}
}

func (p *Profile) originOf(b *core.Allocation) *origin {
	stack := b.Stack
	key := originKey{callsite.Key(stack), b.Allocator.Name(), gpumem.Kind(b.Allocator.Kind())}
	o := p.origins[key]
	if o == nil {
		o = &origin{allocator: key.allocator, kind: key.kind, frames: sync.OnceValue(func() []runtime.Frame { return callsite.Frames(stack) })}
		p.origins[key] = o
	}
	return o
}

func (p *Profile) addHeld(h holder, change tally) {
	t := p.held[h]
	if t == nil {
		t = new(tally)
		p.held[h] = t
	}
	if t.add(change); t.samples == 0 {
		delete(p.held, h)
	}
}
