package safetensors

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/transfer"
)

var (
	// Each ReadAt of an unknown file system may be a round trip.
	readAtStyle = transfer.Style{Gap: 64 * bytesize.KiB, Depth: 24}
	// These two open the file for each request.
	seekStyle    = transfer.Style{Request: 32 * bytesize.MiB, Gap: 64 * bytesize.KiB, Depth: maxOpenFiles}
	onePassStyle = transfer.Style{Request: math.MaxInt64, Gap: math.MaxInt64, Depth: maxOpenFiles}
)

// rangeGap is a few milliseconds of one connection, and so far less than a request to an object store costs.
const rangeGap = 256 * bytesize.KiB

// chooseRoutes gives each item its route, and lists the routes.
func (m *Model) chooseRoutes(p *plan) (routes []*route, err error) {
	for rest := p.items; len(rest) > 0; {
		count := slices.IndexFunc(rest, func(it item) bool { return it.origin != rest[0].origin })
		if count < 0 {
			count = len(rest)
		}
		c := routeChooser{plan: p, shard: m.shards[rest[0].origin], sharded: len(m.shards) > 1, items: rest[:count]}
		if err := c.choose(); err != nil {
			return nil, c.newRoute("", "").inFile(err)
		}
		routes, rest = append(routes, c.routes...), rest[count:]
	}
	return routes, nil
}

// routeChooser decides how to read the items of one file.
type routeChooser struct {
	plan    *plan
	shard   *shard
	sharded bool
	items   []item
	routes  []*route
}

func (c *routeChooser) newRoute(method ReadMethod, reason string) *route {
	r := &route{shard: c.shard, sharded: c.sharded, method: method, reason: reason}
	c.routes = append(c.routes, r)
	return r
}

func (c *routeChooser) assign(r *route) {
	for i := range c.items {
		c.items[i].route = r
	}
}

func (c *routeChooser) choose() error {
	if c.shard.direct != nil {
		return c.chooseOnDisk()
	}
	if c.plan.requireDirect {
		return fmt.Errorf("direct I/O is required: %w: it is only for local files that the model has opened itself", errors.ErrUnsupported)
	}
	r := c.routeOffDisk()
	c.assign(r)
	// Such a part is read piece by piece, and each piece would mean another pass.
	if i := slices.IndexFunc(c.items, func(it item) bool { return it.runs.splitsBytes() }); i >= 0 && r.method == Sequential {
		return inTensor(c.items[i].name(), fmt.Errorf("its part starts or ends inside a byte, and %s; copy the file to a disk first", r.reason))
	}
	return nil
}

func (c *routeChooser) routeOffDisk() *route {
	switch f := c.shard.data.(type) {
	case rangeFile:
		size, parallel := f.RangeLimits()
		style := onePassStyle
		style.Depth = max(parallel, 1)
		if size <= 0 {
			return c.newRoute(Sequential, "the source does not serve ranges").inRequests(f.ReadRange, style)
		}
		// A small load takes shorter ranges, so that it too keeps every connection busy.
		style.Request, style.Gap = min(size, int64(c.plan.size/style.Depth)), rangeGap
		return c.newRoute(Ranges, fmt.Sprintf("the source serves ranges, up to %d at once", style.Depth)).inRequests(f.ReadRange, style)
	case *streamFile:
		if !f.seeks {
			return c.newRoute(Sequential, "the file has neither ReadAt nor Seek").inRequests(f.readRange, onePassStyle)
		}
		return c.newRoute(Ranges, "the file has Seek").inRequests(f.readRange, seekStyle)
	case *cachedFile:
		return c.newRoute(Ranges, "the file has ReadAt").inRequests(sectionsOf(f), readAtStyle)
	}
	return c.newRoute(Ranges, "the model has a reader of its own")
}
