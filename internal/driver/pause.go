package driver

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/internal/sys/spin"
	"github.com/gpumem/gpumem/internal/sys/thread"
)

// Ranks on one GPU share its few hardware queues with every other stream. Work that is queued between two of their launches can
// land behind the first kernel and ahead of the second, where it would wait for ever. So all other calls pause for that moment.
var pause struct {
	expected atomic.Int32 // calls are counted only while this is above 0

	mu        sync.Mutex
	holders   int
	launchers []int // the threads whose calls go on
	drainBy   time.Time
	calls     int // under way
	overdue   int // of those, how many have outlasted a drain; the next does not wait for them again
	held      int
	ended     int // counts the pauses
}

// Both waits are bounded, since a call may need the very launch that waits for it, and a launch a lock that a held call has.
const (
	longDrain = time.Second
	longPause = 2 * longDrain
)

// ExpectPauses must come well before PauseOtherCalls, which does not wait for calls that began earlier.
func ExpectPauses() (stop func()) {
	pause.expected.Add(1)
	return func() { pause.expected.Add(-1) }
}

// PauseOtherCalls waits for the calls that are under way, and holds back new ones from goroutines that have not called it. The same
// goroutine must call ResumeOtherCalls.
func PauseOtherCalls() {
	pause.mu.Lock()
	defer pause.mu.Unlock()
	if pause.holders++; pause.holders == 1 {
		pause.drainBy = time.Now().Add(longDrain)
	}
	if !awaitPause(pause.drainBy, func() bool { return pause.calls <= pause.overdue }) {
		pause.overdue = pause.calls
	}
	runtime.LockOSThread()
	pause.launchers = append(pause.launchers, thread.ID())
}

// ResumeOtherCalls ends the caller's part in the pause once awaitLaunches has returned, which must make no driver call.
func ResumeOtherCalls(awaitLaunches func()) {
	own := thread.ID()
	pause.mu.Lock()
	pause.launchers = slices.DeleteFunc(pause.launchers, func(id int) bool { return id == own })
	pause.mu.Unlock()
	runtime.UnlockOSThread() // A goroutine that is locked yields slowly.
	awaitLaunches()

	pause.mu.Lock()
	defer pause.mu.Unlock()
	if pause.holders--; pause.holders == 0 {
		// They count as under way from now, or one pause after another would hold them for good.
		pause.calls, pause.held = pause.calls+pause.held, 0
		pause.ended++
	}
}

// Call is a few driver calls that a pause waits for.
type Call struct{ counted bool }

// BeginCall waits for the end of another goroutine's pause.
func BeginCall() Call { return Call{pause.expected.Load() > 0 && countCall()} }

// End follows each BeginCall.
func (c Call) End() {
	if c.counted {
		uncountCall()
	}
}

func countCall() bool {
	pause.mu.Lock()
	defer pause.mu.Unlock()
	if pause.holders == 0 {
		pause.calls++
		return true
	}
	if slices.Contains(pause.launchers, thread.ID()) {
		return false
	}
	pause.held++
	ended := pause.ended
	if !awaitPause(time.Now().Add(longPause), func() bool { return pause.ended != ended }) {
		pause.calls, pause.held = pause.calls+1, pause.held-1
	}
	return true
}

func uncountCall() {
	pause.mu.Lock()
	defer pause.mu.Unlock()
	pause.calls--
	pause.overdue = min(pause.overdue, pause.calls)
}

// awaitPause needs pause.mu. It polls, since most waits are over sooner than a goroutine parks and wakes.
func awaitPause(deadline time.Time, reached func() bool) bool {
	for waits := 0; !reached(); waits++ {
		if time.Now().After(deadline) {
			return false
		}
		pause.mu.Unlock()
		spin.BackOff(waits)
		pause.mu.Lock()
	}
	return true
}
