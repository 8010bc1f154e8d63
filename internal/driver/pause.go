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
	calls     int           // under way
	held      int           // waiting for resumed
	resumed   chan struct{} // nil while none is held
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
	for waits := 0; pause.calls > 0 && time.Now().Before(pause.drainBy); waits++ {
		pause.mu.Unlock()
		spin.BackOff(waits)
		pause.mu.Lock()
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
	if pause.holders--; pause.holders == 0 && pause.resumed != nil {
		// They count as under way from now, or one pause after another would hold them for good.
		pause.calls, pause.held = pause.calls+pause.held, 0
		close(pause.resumed)
		pause.resumed = nil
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
	if pause.held++; pause.resumed == nil {
		pause.resumed = make(chan struct{})
	}
	resumed := pause.resumed
	pause.mu.Unlock()
	select {
	case <-resumed:
	case <-time.After(longPause):
	}
	pause.mu.Lock()
	if pause.resumed == resumed {
		pause.calls, pause.held = pause.calls+1, pause.held-1
	}
	return true
}

func uncountCall() {
	pause.mu.Lock()
	defer pause.mu.Unlock()
	pause.calls--
}
