package safetensors

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/sys/pagecache"
	"github.com/gpumem/gpumem/internal/transfer"
)

const (
	// A load that wants less of a file evicts little, and such files, as adapters are, tend to be loaded again.
	leastDirectLoad = 16 * bytesize.MiB
	// Shorter runs make poor requests to a disk, and the gaps between them are what the other ranks want.
	leastDirectRun = 64 * bytesize.KiB
	cacheSamples   = 64

	tooShortForDirect = "the load is too short for direct I/O"
)

var (
	// The depth is as many staging slots as one stream's readers may fill.
	directStyle = transfer.Style{Gap: 16 * bytesize.KiB, Align: pagecache.Block, Depth: 24}
	// Each worker keeps to a long stretch of its own, which lets the system read ahead of it.
	coldBufferedStyle = transfer.Style{Request: 64 * bytesize.MiB, Gap: 16 * bytesize.KiB, Depth: 16}
)

// chooseOnDisk is choose for a file of the system's.
func (c *routeChooser) chooseOnDisk() error {
	if c.plan.requireDirect {
		if err := c.shard.direct.check(); err != nil {
			return fmt.Errorf("direct I/O is required: %w", err)
		}
		c.assignDirect("direct I/O was required", 0)
		return nil
	}
	cold, reason := c.isCold()
	switch {
	case !cold:
		c.assign(c.newRoute(Buffered, reason))
		return nil
	case c.wanted() < leastDirectLoad:
		reason += ", and " + tooShortForDirect
	case c.plan.forbidDirect:
		reason += ", and direct I/O was turned off"
	default:
		err := c.shard.direct.check()
		if err == nil {
			c.assignDirect(reason, leastDirectRun)
			return nil
		}
		reason += fmt.Sprintf(", and direct I/O failed: %v", err)
	}
	c.assign(c.coldBufferedRoute(reason))
	return nil
}

// coldBufferedRoute skips the gaps between runs that are cheap to read through only when they are cached.
func (c *routeChooser) coldBufferedRoute(reason string) *route {
	style := coldBufferedStyle
	style.Request = min(style.Request, int64(c.plan.size/style.Depth))
	return c.newRoute(Buffered, reason).inRequests(sectionsOf(c.shard.data), style)
}

// assignDirect leaves to the page cache the parts with runs below leastRun bytes, and those that split bytes.
func (c *routeChooser) assignDirect(reason string, leastRun int) {
	direct := c.newRoute(Direct, reason).inRequests(sectionsOf(c.shard.direct), directStyle)
	buffered := c.coldBufferedRoute("some parts have rows that are too short for direct I/O, or that split bytes")
	for i := range c.items {
		it := &c.items[i]
		if it.route = direct; it.runs.splitsBytes() || it.runs.count > 1 && it.runs.width/8 < leastRun {
			it.route = buffered
		}
	}
}

func (c *routeChooser) wanted() (bytes int) {
	for i := range c.items {
		bytes += c.items[i].runs.size()
	}
	return bytes
}

// spanned is the wanted bytes and the gaps between their runs.
func (c *routeChooser) spanned() (bytes int) {
	for i := range c.items {
		if r := c.items[i].runs; r.size() > 0 {
			bytes += ((r.count-1)*r.pitch + r.width + 7) / 8
		}
	}
	return bytes
}

// isCold reports whether the load spans much of the file, and most of what it wants is known not to be cached.
func (c *routeChooser) isCold() (cold bool, reason string) {
	wanted := c.wanted()
	if wanted < cacheSamples || c.spanned() < leastDirectLoad {
		return false, tooShortForDirect
	}
	cached, err := c.countCached(c.sampleOffsets(wanted))
	switch {
	case err != nil:
		return false, fmt.Sprintf("the system does not say what is cached: %v", err)
	case cached >= cacheSamples/2:
		return false, "the file is cached"
	}
	return true, "the file is not cached"
}

// sampleOffsets spreads the samples evenly over the wanted bytes. They start at random, since taking one may cache it.
func (c *routeChooser) sampleOffsets(wanted int) (offsets []int64) {
	step := wanted / cacheSamples
	at := rand.IntN(step)
	for _, it := range c.items {
		for ; at < it.runs.size() && len(offsets) < cacheSamples; at += step {
			offsets = append(offsets, int64(it.begin)+int64(it.runs.source(8*at)/8))
		}
		at -= it.runs.size()
	}
	return offsets
}

func (c *routeChooser) countCached(offsets []int64) (int, error) {
	f := c.shard.data.(*cachedFile)
	file, err := f.acquire()
	if err != nil {
		return 0, err
	}
	defer f.release()
	local, ok := file.(*os.File)
	if !ok {
		return 0, errors.ErrUnsupported
	}
	return pagecache.Count(local, f.identity.Size(), offsets)
}
