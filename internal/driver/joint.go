package driver

import (
	"sync"
	"time"
)

// A joint launch is goroutines launching kernels that wait for each other. A call such as cuMemFree waits for the device,
// and keeps every other thread from launching meanwhile. Between two of those launches it would wait for ever, so the two
// kinds take turns. The driver's lock is the process's, and so is this state.
var joint struct {
	mu       sync.Mutex
	launches int
	waits    int           // under way, or next once launches is 0
	clear    chan struct{} // closed when launches falls to 0; nil while nothing waits for that
	// next is held by a launch that waits for its turn. Later waits queue behind it, or overlapping ones would keep it out for good.
	next sync.Mutex
}

// BeginJointLaunch waits for the calls of ApartFromJointLaunches that are under way. It reports false if giveUp did
// first. Calls may nest.
func BeginJointLaunch(giveUp func() bool) bool {
	isNext := false
	for ; ; time.Sleep(20 * time.Microsecond) {
		joint.mu.Lock()
		admitted := joint.launches > 0 || joint.waits == 0
		if admitted {
			joint.launches++
		}
		joint.mu.Unlock()
		isNext = isNext || !admitted && joint.next.TryLock()
		if admitted || giveUp() {
			if isNext {
				joint.next.Unlock()
			}
			return admitted
		}
	}
}

// EndJointLaunch comes once all the goroutines have launched.
func EndJointLaunch() {
	joint.mu.Lock()
	defer joint.mu.Unlock()
	if joint.launches--; joint.launches == 0 && joint.clear != nil {
		close(joint.clear)
		joint.clear = nil
	}
}

// ApartFromJointLaunches is for a call that may wait for the whole device.
func ApartFromJointLaunches(call func() error) error { return apart(call, false) }

// PreferablyApartFromJointLaunches is for a call that waits for the whole device only when the driver resizes its own tables. A
// joint launch that takes long may be waiting for this very goroutine, so the call then goes ahead.
func PreferablyApartFromJointLaunches(call func() error) error { return apart(call, true) }

// longJointLaunch is far more than goroutines that have met take to launch.
const longJointLaunch = 500 * time.Millisecond

func apart(call func() error, mayGoAhead bool) error {
	joint.next.Lock()
	joint.mu.Lock()
	joint.next.Unlock()
	joint.waits++
	if joint.launches > 0 && joint.clear == nil {
		joint.clear = make(chan struct{})
	}
	cleared := joint.clear
	joint.mu.Unlock()
	defer func() {
		joint.mu.Lock()
		defer joint.mu.Unlock()
		joint.waits--
	}()
	if cleared != nil {
		var tooLong <-chan time.Time
		if mayGoAhead {
			tooLong = time.After(longJointLaunch)
		}
		select {
		case <-cleared:
		case <-tooLong:
		}
	}
	return call()
}
