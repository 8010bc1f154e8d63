package pool

import "time"

// Streams that allocate as fast as they can, on several cores, must keep out of each other's way. Those of a server do
// not, and must go on sharing their memory.
const (
	// A stream that finds the shared arena locked more than once in collisionWeight tries, with no pause of collisionPause,
	// for long enough to score contendedScore, leases its large blocks too.
	collisionWeight = 16
	contendedScore  = 32 * collisionWeight
	collisionPause  = 200 * time.Microsecond
	// runningFor is how long an arena is left alone once its stream has been seen to allocate at the same moment as another.
	runningFor = 100 * time.Microsecond
)

var processStart = time.Now()

// LockShared locks the shared arena for a request of a's stream. If it reports false it has not, and the request
// should go to Pool.Alloc.
func (a *Arena) LockShared(shared *Arena) bool {
	if a.collisions.Load() == 0 && shared.Mu.TryLock() {
		return true
	}
	return a.lockContended(shared)
}

func (a *Arena) lockContended(shared *Arena) bool {
	switch {
	case a.contended():
		return false
	case shared.Mu.TryLock():
		a.collisions.Store(max(a.collisions.Load()-1, 0))
	default:
		now := int64(time.Since(processStart))
		if now-a.lastCollision.Swap(now) > int64(collisionPause) {
			a.collisions.Store(0)
		}
		a.collisions.Add(collisionWeight)
		shared.Mu.Lock()
	}
	return true
}

func (a *Arena) contended() bool { return a.collisions.Load() >= contendedScore }

// lockUnlessRunning locks the arena for a request of another. Streams that allocate at the same moment would otherwise
// hold each other up, look idle for that, and take each other's blocks without end.
func (a *Arena) lockUnlessRunning() bool {
	now := time.Since(processStart)
	switch {
	case now < time.Duration(a.runningUntil.Load()):
		return false
	case a.requests.Load() == 0 && a.Mu.TryLock():
		return true
	}
	a.runningUntil.Store(int64(now + runningFor))
	return false
}
