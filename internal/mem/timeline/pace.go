package timeline

import "time"

// An engine allocates and frees for every kernel, and its threads share the driver's lock. A fence or a question for each
// took 4% of a server's time, so its streams get one of each in enginePace, unless the pool would otherwise grow.
const enginePace = 500 * time.Microsecond

var processStart = time.Now()

// FenceFree is Fence for the mark of a free, which can do without.
func (m Mark) FenceFree() {
	if m.Known() {
		return
	}
	if e := m.Timeline.engine; e != nil {
		now := time.Since(processStart)
		if now < time.Duration(e.nextFence.Load()) {
			return
		}
		e.nextFence.Store(int64(now + enginePace))
	}
	m.Fence()
}

// NoteBusy says that Poll has just reported false.
func (m Mark) NoteBusy() {
	if e := m.Timeline.engine; e != nil {
		e.nextPoll.Store(int64(time.Since(processStart) + enginePace))
	}
}

// JustBusy reports whether the stream was found busy so recently that it is not worth asking again.
func (m Mark) JustBusy() bool {
	e := m.Timeline.engine
	return e != nil && !m.Known() && time.Since(processStart) < time.Duration(e.nextPoll.Load())
}
