package engine

import "github.com/gpumem/gpumem/internal/driver"

// Counter is a level and its history, as PyTorch reports them.
type Counter struct{ Current, Peak, Added, Removed int64 }

func (c *Counter) add(change int) {
	if c.Current += int64(change); change < 0 {
		c.Removed -= int64(change)
		return
	}
	c.Added += int64(change)
	c.Peak = max(c.Peak, c.Current)
}

// Counts describes the GPU memory of all a device's pools.
type Counts struct {
	Blocks Counter
	// Allocated is the blocks' sizes, and Requested those before rounding.
	Allocated, Requested Counter
	// Reserved is sampled at each allocation, each reading and each SampleReserved.
	Reserved Counter
}

func (c *Counts) all() []*Counter {
	return []*Counter{&c.Blocks, &c.Allocated, &c.Requested, &c.Reserved}
}

// count takes +1 for a new block, and -1 for one that has gone. It needs Table.mu.
func (p *Pool) count(b *Block, sign int) {
	if p.blocks, p.bytes = p.blocks+sign, p.bytes+sign*b.Size; !p.onGPU {
		return
	}
	c := &p.dev.counts
	c.Blocks.add(sign)
	c.Allocated.add(sign * b.Size)
	c.Requested.add(sign * b.Requested)
	if sign > 0 {
		p.dev.sampleReserved()
	}
}

// sampleReserved needs Table.mu.
func (d *Device) sampleReserved() {
	d.counts.Reserved.add(d.core.Reserved(driver.GPU) - int(d.counts.Reserved.Current))
}

// SampleReserved follows a sleep or a wake, which changes what is reserved with no allocation.
func (d *Device) SampleReserved() { d.changeCounts(func(*Counter) {}) }

// Counts reads the counters.
func (d *Device) Counts() Counts { return d.changeCounts(func(*Counter) {}) }

// ResetPeaks lowers each peak to the present level.
func (d *Device) ResetPeaks() { d.changeCounts(func(c *Counter) { c.Peak = c.Current }) }

// ResetTotals sets what has been added and removed to 0.
func (d *Device) ResetTotals() { d.changeCounts(func(c *Counter) { c.Added, c.Removed = 0, 0 }) }

func (d *Device) changeCounts(change func(*Counter)) Counts {
	d.table.mu.Lock()
	defer d.table.mu.Unlock()
	d.sampleReserved()
	for _, c := range d.counts.all() {
		change(c)
	}
	return d.counts
}
