package safetensors

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/kernels"
)

// LoadOption is a setting of [Model.Load] and [Model.LoadInto].
type LoadOption func(*loadSettings)

type loadSettings struct {
	named    bool
	names    []string
	keep     func(Info) bool
	part     func(Info) Part
	progress func(done, total int)
	reading
	converting
}

// WithNames loads only these tensors. A name that the model lacks is an error. Given twice it adds names, and given
// none it loads nothing.
func WithNames(names ...string) LoadOption {
	return func(s *loadSettings) { s.named, s.names = true, append(s.names, names...) }
}

// WithFilter loads only the tensors for which keep is true.
func WithFilter(keep func(Info) bool) LoadOption { return func(s *loadSettings) { s.keep = keep } }

// WithParts loads the part of each tensor that choose returns: a [Split], a [Range], or the zero Part for all of it. A
// part of a dimension that the tensor lacks is an error, so look at [Info.Shape] for biases and scalars.
func WithParts(choose func(Info) Part) LoadOption { return func(s *loadSettings) { s.part = choose } }

// WithProgress has report called with the bytes read so far and the bytes to read: first with none done, once the
// checks have passed, and last with all. The bytes are those of the stored types. Calls come one at a time, on any
// goroutine, and hold up the load.
func WithProgress(report func(done, total int)) LoadOption {
	return func(s *loadSettings) { s.progress = report }
}

// plan is what a load will read, in the order of the files.
type plan struct {
	items    []item
	size     int      // as stored
	shards   []*shard // those that the items are in
	progress func(done, total int)
	reading
	converting
}

// item is a tensor, or a part of one, to load.
type item struct {
	*entry
	dims  []int
	runs  runs
	route *route

	conversion kernels.Conversion
}

func (m *Model) plan(settings loadSettings) (*plan, error) {
	if m.files.isClosed() {
		return nil, errModelClosed
	}
	if err := settings.checkType(); err != nil {
		return nil, err
	}
	entries, err := m.choose(settings)
	if err != nil {
		return nil, err
	}
	p := &plan{items: make([]item, len(entries)), progress: settings.progress, reading: settings.reading, converting: settings.converting}
	for i, e := range entries {
		var part Part
		if settings.part != nil {
			part = settings.part(m.info(e))
		}
		dims, runs, err := part.locate(e)
		if err != nil {
			return nil, inTensor(e.name(), err)
		}
		p.items[i] = item{entry: e, dims: clampEmptyShape(dims), runs: runs, conversion: settings.conversionOf(e.dtype)}
		p.size += runs.size()
		p.shards = append(p.shards, m.shards[e.origin])
	}
	p.shards = slices.Compact(p.shards)
	return p, p.checkFiles()
}

func (p *plan) checkFiles() error {
	for _, s := range p.shards {
		if err := s.check(); err != nil {
			return err
		}
	}
	return nil
}

// checkSources asks the source of each file that is not the system's, several at once.
func (p *plan) checkSources(ctx context.Context) error {
	limit := maxOpenFiles
	for _, s := range p.shards {
		if f, ok := s.data.(rangeFile); ok {
			_, parallel := f.RangeLimits()
			limit = min(limit, max(parallel, 1))
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(limit)
	for _, s := range p.shards {
		if s.direct == nil {
			group.Go(func() error { return s.checkAtSource(ctx) })
		}
	}
	return group.Wait()
}

func (m *Model) choose(settings loadSettings) (entries []*entry, err error) {
	if settings.named {
		if entries, err = m.find(settings.names); err != nil {
			return nil, err
		}
	} else {
		entries = make([]*entry, len(m.entries))
		for i := range entries {
			entries[i] = &m.entries[i]
		}
	}
	if settings.keep != nil {
		entries = slices.DeleteFunc(entries, func(e *entry) bool { return !settings.keep(m.info(e)) })
	}
	slices.SortFunc(entries, func(a, b *entry) int {
		return cmp.Or(cmp.Compare(a.origin, b.origin), cmp.Compare(a.begin, b.begin), compareNames(*a, *b))
	})
	return slices.Compact(entries), nil
}

func (m *Model) find(names []string) (entries []*entry, err error) {
	var missing []string
	for _, name := range names {
		if e := findEntry(m.entries, name); e != nil {
			entries = append(entries, e)
		} else {
			missing = append(missing, name)
		}
	}
	if len(missing) == 0 {
		return entries, nil
	}
	slices.Sort(missing)
	if len(m.entries) == 0 {
		return nil, errors.New("the model has no tensors")
	}
	return nil, fmt.Errorf("the model has no tensor %s; its names are like %s", listSome(missing), quote(m.entries[0].name()))
}

// clampEmptyShape zeroes the extents of an empty tensor that would make its strides overflow. The format allows them, and a
// gpumem.Tensor does not.
func clampEmptyShape(dims []int) []int {
	if !slices.Contains(dims, 0) {
		return dims
	}
	room := 2 * core.MaxSize // in elements
	for i, extent := range dims {
		if extent > room {
			dims[i] = 0
		}
		room /= max(dims[i], 1)
	}
	return dims
}
