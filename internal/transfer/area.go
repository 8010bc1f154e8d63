package transfer

import (
	"sync"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/prune"
)

// Area is pinned memory that only the queued work of one stream touches. The stream runs in order, so each of its
// copies can use the whole area without waiting for the one before.
type Area struct {
	Addr uintptr
	Size int

	set      *areaSet
	queueing sync.Mutex // keeps the steps of two goroutines' copies apart, and guards Addr

	// Under set.mu.
	users int
	last  timeline.Mark // the owner's, after its last copy
}

// Bounce returns an area for copies of size bytes on line, which may be smaller than that. It waits for no stream. Queue
// the work and then call Release.
func (e *Engine) Bounce(line *timeline.Timeline, size int) (*Area, error) {
	return e.bounces.acquire(line, size)
}

// Relay is Bounce for a copy to another device. Its areas are apart because their holder may call Bounce.
func (e *Engine) Relay(line *timeline.Timeline, size int) (*Area, error) {
	return e.relays.acquire(line, size)
}

// Release keeps the area from other streams until the work queued so far has finished.
func (a *Area) Release() {
	a.set.mu.Lock()
	last := a.last.Timeline.Now()
	a.last = last
	a.users--
	a.queueing.Unlock()
	a.set.mu.Unlock()
	last.Fence() // so that later work does not keep the area
}

// areas has a few large areas, and a small one for every stream that finds those taken.
type areas struct{ large, small areaSet }

func (as *areas) init(memory *pinnedMemory, cfg AreaConfig) {
	as.large = areaSet{memory: memory, size: cfg.Large, most: cfg.MostLarge, owned: map[*timeline.Timeline]*Area{}}
	as.small = areaSet{memory: memory, size: cfg.Small, owned: map[*timeline.Timeline]*Area{}}
}

func (as *areas) acquire(line *timeline.Timeline, size int) (*Area, error) {
	// A graph would go on using the area after it had passed to another stream.
	err := refuseCapture(line)
	if err != nil {
		return nil, err
	}
	var a *Area
	if size > as.small.size {
		a = as.large.take(line)
	}
	if a == nil {
		a = as.small.take(line)
	}
	a.queueing.Lock()
	if a.Addr == 0 {
		if a.Addr, err = a.set.memory.alloc(a.Size); err != nil {
			a.Release()
			return nil, err
		}
	}
	return a, nil
}

// areaSet is the areas of one size. A stream has at most one, and keeps it until another stream finds it idle.
type areaSet struct {
	memory *pinnedMemory
	size   int
	most   int // 0 for no limit

	mu     sync.Mutex // never held across a driver call
	owned  map[*timeline.Timeline]*Area
	idle   []*Area
	passes prune.Schedule
}

// take counts one more user of line's area. It returns nil if line has none and the set is used up.
func (set *areaSet) take(line *timeline.Timeline) *Area {
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.owned[line] == nil && len(set.idle) == 0 && (set.full() || set.passes.Due(len(set.owned))) {
		set.mu.Unlock()
		pollAll(set.marks())
		set.mu.Lock()
		set.collect()
	}
	a := set.owned[line]
	if a == nil {
		switch last := len(set.idle) - 1; {
		case last >= 0:
			a, set.idle = set.idle[last], set.idle[:last]
		case set.full():
			return nil
		default:
			a = &Area{Size: set.size, set: set}
		}
		set.owned[line], a.last = a, timeline.Mark{Timeline: line}
	}
	a.users++
	return a
}

func (set *areaSet) full() bool { return set.most > 0 && len(set.owned) >= set.most }

// collect takes their areas from the streams that are known to have finished with them. It needs set.mu.
func (set *areaSet) collect() {
	set.owned = prune.Map(&set.passes, set.owned, func(_ *timeline.Timeline, a *Area) bool {
		idle := a.users == 0 && a.last.Known()
		if idle {
			a.last, set.idle = timeline.Mark{}, append(set.idle, a)
		}
		return idle
	})
}

// marks lists the work that areas are waiting for.
func (set *areaSet) marks() (marks []timeline.Mark) {
	set.mu.Lock()
	defer set.mu.Unlock()
	for _, a := range set.owned {
		if a.users == 0 && !a.last.Known() {
			marks = append(marks, a.last)
		}
	}
	return marks
}

// takeMemory removes the idle areas or, if all is set, every one, and returns their memory.
func (set *areaSet) takeMemory(all bool) (blocks []block) {
	set.mu.Lock()
	defer set.mu.Unlock()
	if all {
		for _, a := range set.owned {
			a.last = timeline.Mark{}
		}
	}
	set.collect()
	for _, a := range set.idle {
		if a.Addr != 0 {
			blocks = append(blocks, block{a.Addr, a.Size})
		}
	}
	set.idle = nil
	return blocks
}

// pollAll reports whether all the marks are reached. Unlike a search, it asks about each.
func pollAll(marks []timeline.Mark) bool {
	all := true
	for _, m := range marks {
		all = m.Poll() && all
	}
	return all
}
