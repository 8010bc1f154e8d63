package soak

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var allocatorOps = []operation{
	{name: "allocator/alloc", weight: 40, run: allocate},
	{name: "allocator/free", weight: 20, run: withTwo(anything, freeWithWorkQueued)},
	{name: "allocator/segments", weight: 1, run: listSegments},
	{name: "allocator/replace", weight: 2, run: replaceGuest},
}

// source is an allocator that all workers share.
type source struct {
	*gpumem.Allocator
	name    string
	largest int
	limit   int
	paged   bool
	listed  bool // in sources
	// users counts the items, and one more while workers may draw on it. Whoever takes it to 0 closes the allocator.
	users   atomic.Int64
	mailbox chan parcel
}

type allocators struct {
	budget   *gpumem.Budget
	sources  []*source // each once
	drawn    []*source // as often as they are to be chosen
	pressed  []*source // in the budget, with a limit and an evictor
	sleeper  *source
	spacious *source // the default pool
	engines  *source // which an engine uses too
	outside  *source // stands for wrapped and imported memory
	lender   lender

	guestMu sync.Mutex
	guest   *source // comes and goes
}

// maxWait keeps a worker that is refused from sitting out much of a short run.
const maxWait = 20 * time.Millisecond

func (w *worker) openAllocators() {
	w.budget = must.Get(gpumem.NewBudget(w.budgetLimit()))
	w.lender.open(w)
	for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed} {
		if w.has(kind) {
			w.enlist(2, w.asSource(w.dev.Allocator(kind), gpumem.AllocatorConfig{Name: "default " + kind.String(), Kind: kind}))
		}
	}
	w.spacious = w.sources[0]
	for _, cfg := range w.configs() {
		w.enlist(1, w.newSource(cfg))
	}
	w.pressed = []*source{
		w.enlist(10, w.newSource(gpumem.AllocatorConfig{Name: "pages", Limit: w.limit, Budget: w.budget})),
		w.enlist(6, w.newSource(gpumem.AllocatorConfig{Name: "rival", Limit: w.limit, Budget: w.budget, Reserve: w.limit / 8})),
		w.enlist(3, w.newSource(gpumem.AllocatorConfig{Name: "chunks", Limit: w.limit / 2, Budget: w.budget, ChunkSize: 2 * mib})),
	}
	for _, from := range w.pressed {
		w.ok(from.SetEvictor(w.evictor(from)))
	}
	w.sleeper = w.enlist(3, w.newSource(gpumem.AllocatorConfig{Name: "sleeper", Limit: w.limit / 2, Budget: w.budget}))
	w.guest = w.newSource(w.configs()[0])
	w.outside = w.asSource(nil, gpumem.AllocatorConfig{Name: "outside"})
}

// enlist lets all workers draw on a source.
func (a *allocators) enlist(weight int, from *source) *source {
	a.sources, from.listed = append(a.sources, from), true
	a.drawn = append(a.drawn, slices.Repeat([]*source{from}, weight)...)
	return from
}

func (w *world) budgetLimit() int { return w.limit * 5 / 2 }

func (w *world) has(kind gpumem.Kind) bool {
	return kind != gpumem.Managed || w.dev.Require(gpumem.FeatureManagedMemory) == nil
}

// configs is every kind with every strategy, and with a Resource.
func (w *world) configs() (all []gpumem.AllocatorConfig) {
	for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed} {
		if w.has(kind) {
			all = append(all,
				gpumem.AllocatorConfig{Kind: kind, Limit: w.limit / 4},
				gpumem.AllocatorConfig{Kind: kind, Limit: w.limit / 4, Strategy: gpumem.Direct})
		}
	}
	all = append(all,
		gpumem.AllocatorConfig{Limit: w.limit / 4, Budget: w.budget, Resource: &w.lender},
		gpumem.AllocatorConfig{Kind: gpumem.Pinned, Strategy: gpumem.Direct, Resource: &w.lender})
	if w.dev.Require(gpumem.FeatureDriverPool) == nil {
		all = append(all, gpumem.AllocatorConfig{Strategy: gpumem.DriverPool, Limit: w.limit})
	}
	if w.dev.Require(gpumem.FeatureVirtualMemory) == nil {
		all = append(all, gpumem.AllocatorConfig{Limit: w.limit / 2, Budget: w.budget, PageSize: 4 * mib})
	}
	return all
}

func (w *worker) newSource(cfg gpumem.AllocatorConfig) *source {
	if cfg.Name == "" {
		cfg.Name = fmt.Sprint(cfg.Kind, " ", cfg.Strategy)
	}
	if cfg.Resource != nil {
		cfg.Name += " lent"
	}
	cfg.MaxWait = maxWait
	return w.asSource(must.Get(w.dev.NewAllocator(cfg)), cfg)
}

func (w *worker) asSource(a *gpumem.Allocator, cfg gpumem.AllocatorConfig) *source {
	from := &source{Allocator: a, name: cfg.Name, largest: w.large, limit: cfg.Limit, mailbox: make(chan parcel, 4)}
	if cfg.Kind == gpumem.Managed {
		from.largest = mib // Oversubscribing it can hang a GPU.
	}
	from.paged = a != nil && cfg.Kind == gpumem.GPU && cfg.Strategy == gpumem.Pool && cfg.Resource == nil &&
		cfg.ChunkSize == 0 && !cfg.Shareable && w.dev.Require(gpumem.FeatureVirtualMemory) == nil
	from.users.Store(1)
	return from
}

// draw chooses a source that stays open until the operation ends.
func (w *worker) draw() *source {
	from := pick(w, w.drawn)
	w.guestMu.Lock()
	defer w.guestMu.Unlock()
	if w.chance(10) {
		from = w.guest
	}
	from.users.Add(1)
	w.leaving = append(w.leaving, from)
	return from
}

func (w *worker) letGo(from *source) {
	if from.users.Add(-1) == 0 {
		w.note("  close %s", from.name)
		w.ok(repeatWhile(gpumem.ErrBusy, from.Close)) // An export holds memory until its work has finished.
	}
}

func (w *worker) size(from *source) int {
	if w.chance(4) {
		return 1 + w.rng.IntN(from.largest)
	}
	return w.upTo(small)
}

// alloc is nil if memory is short. The contents are still to be set.
func (w *worker) alloc(from *source, size int, opts ...gpumem.AllocOption) *item {
	var b gpumem.Buffer
	if !w.do(func() (err error) { b, err = from.Alloc(w.s, size, opts...); return err }, gpumem.ErrOutOfMemory) {
		return nil
	}
	return w.adopt(b, from)
}

func (w *worker) allocWritten(from *source, size int) *item {
	it := w.alloc(from, size)
	if it != nil {
		w.write(it.piece)
	}
	return it
}

func allocate(w *worker) bool {
	from := w.draw()
	if w.chance(5) {
		return w.alloc(from, w.size(from), gpumem.WithZeros()) != nil
	}
	return w.allocWritten(from, w.size(from)) != nil
}

// freeWithWorkQueued shows memory that is reused too soon from both sides: the late copy would read the next owner's
// bytes, and the late fill would spoil them.
func freeWithWorkQueued(w *worker, witness, doomed *item) bool {
	if w.chance(2) {
		w.stall(w.s)
	}
	w.copy(w.matched(witness.piece, doomed.piece))
	w.fill(doomed.piece)
	w.free(doomed)
	w.refuses(doomed.buf.Free, gpumem.ErrFreed)
	return true
}

func listSegments(w *worker) bool {
	segments := must.Get(pick(w, w.pressed).Segments())
	slices.SortFunc(segments, func(a, b gpumem.Segment) int { return cmp.Compare(a.Ptr, b.Ptr) })
	for i, s := range segments {
		follows := i == 0 || segments[i-1].Ptr+uintptr(segments[i-1].Size) <= s.Ptr
		w.expect(s.Size > 0 && s.Ptr >= s.Base && follows, "segment %d is out of place in %+v", i, segments)
	}
	return len(segments) > 0
}

func replaceGuest(w *worker) bool {
	next := w.newSource(pick(w, w.configs()))
	w.guestMu.Lock()
	defer w.guestMu.Unlock()
	w.leaving, w.guest = append(w.leaving, w.guest), next
	return true
}

// closeAllocators first checks that each is empty, and can give all its memory back.
func (w *worker) closeAllocators() {
	w.letGo(w.guest)
	for w.wrapped.Load() > 0 { // Their memory comes from these.
		time.Sleep(time.Millisecond)
	}
	for _, from := range w.sources {
		w.note("empty %s", from.name)
		w.expect(from.users.Load() == 1, "the test has lost %d items of %s", from.users.Load()-1, from.name)
		for from.Stats().InUse > 0 { // A deleter or a client's release may be on its way.
			time.Sleep(time.Millisecond)
		}
		must.Get(from.Trim(w.ctx, 0))
		stats := from.Stats()
		w.expect(stats.Reserved == 0 && stats.Allocs == stats.Frees, "%s is not empty: %+v", from.name, stats.Usage)
	}
	w.expect(w.budget.Reserved() == 0, "%d bytes of the budget are still reserved", w.budget.Reserved())
	for kind, usage := range w.dev.Stats().Kinds {
		w.expect(usage.InUse == 0 && usage.Reserved == 0, "%v memory is left: %v", kind, usage)
	}
}

// lender is a user's Resource.
type lender struct {
	s     *gpumem.Stream
	kinds map[gpumem.Kind]*gpumem.Allocator
}

func (l *lender) open(w *worker) {
	l.s, l.kinds = w.newStream(), map[gpumem.Kind]*gpumem.Allocator{}
	for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Pinned} {
		l.kinds[kind] = must.Get(w.dev.NewAllocator(gpumem.AllocatorConfig{Name: "lender", Kind: kind, Strategy: gpumem.Direct, MaxWait: -1}))
	}
}

func (l *lender) Alloc(request gpumem.Request) (gpumem.Region, error) {
	b, err := l.kinds[request.Kind].Alloc(l.s, request.Size)
	if err != nil {
		return gpumem.Region{}, err
	}
	ptr, err := b.Ptr(l.s)
	return gpumem.Region{Ptr: ptr, Size: request.Size, Tag: b}, err
}

func (l *lender) Free(region gpumem.Region) error { return region.Tag.(gpumem.Buffer).Free() }
