package transfer

import "sync"

// storeChooser learns whether long uploads go faster when their staging bypasses the caches. The device reads cached
// bytes sooner and a core writes uncached ones sooner, so the answer is whichever side is behind on this machine.
// Mixing the two within an upload is slower than either.
type storeChooser struct {
	mu        sync.Mutex
	bypass    bool    // the choice for the next upload
	otherCost float64 // seconds per byte of the way not chosen; 0 until it has been tried
}

func (c *storeChooser) choose() (bypass bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.bypass
}

// learn takes the seconds per byte of an upload that used bypass, and switches if the other way was faster.
func (c *storeChooser) learn(bypass bool, cost float64) {
	const (
		decay      = 0.99 // so that the slower way is tried again, in case the machine's load has changed
		worstRatio = 1.5  // a higher cost means that the upload had to wait for its stream
	)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case bypass != c.bypass: // Another upload has changed the choice meanwhile.
	case cost > c.otherCost:
		c.bypass, c.otherCost = !bypass, cost
	default:
		c.otherCost = decay * min(c.otherCost, worstRatio*cost)
	}
}
