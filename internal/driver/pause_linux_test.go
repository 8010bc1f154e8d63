package driver

import (
	"testing"
	"time"
)

// beginElsewhere starts a call on another goroutine.
func beginElsewhere() <-chan Call {
	began := make(chan Call, 1)
	go func() { began <- BeginCall() }()
	return began
}

func pending[T any](c <-chan T) bool {
	time.Sleep(20 * time.Millisecond)
	return len(c) == 0
}

// pauseElsewhere starts a pause on another goroutine, which holds it until resume has returned.
func pauseElsewhere() (paused <-chan bool, resume func()) {
	began, release, ended := make(chan bool, 1), make(chan bool), make(chan bool)
	go func() {
		PauseOtherCalls()
		began <- true
		ResumeOtherCalls(func() { <-release })
		close(ended)
	}()
	return began, func() { close(release); <-ended }
}

func TestAPauseHoldsOnlyOtherGoroutinesCalls(t *testing.T) {
	defer ExpectPauses()()
	start := time.Now()
	PauseOtherCalls()
	other := beginElsewhere()
	BeginCall().End()
	if time.Since(start) >= longPause {
		t.Error("the launcher's own call was held")
	}
	paused, resume := pauseElsewhere()
	<-paused
	ResumeOtherCalls(func() {})
	if !pending(other) {
		t.Error("a call began before the last launcher had resumed")
	}
	resume()
	(<-other).End()
}

func TestAPauseWaitsForCallsUnderWay(t *testing.T) {
	defer ExpectPauses()()
	call := BeginCall()
	paused, resume := pauseElsewhere()
	if !pending(paused) {
		t.Error("the pause began during a call")
	}
	call.End()
	<-paused
	resume()
}

func TestAHeldCallComesBeforeTheNextPause(t *testing.T) {
	defer ExpectPauses()()
	PauseOtherCalls()
	other := beginElsewhere()
	for held := 0; held == 0; time.Sleep(time.Millisecond) {
		pause.mu.Lock()
		held = pause.held
		pause.mu.Unlock()
	}
	ResumeOtherCalls(func() {})
	paused, resume := pauseElsewhere()
	if !pending(paused) {
		t.Error("the next pause overtook the call")
	}
	(<-other).End()
	<-paused
	resume()
}

func TestNeitherSideOfAPauseWaitsForEver(t *testing.T) {
	defer ExpectPauses()()
	stuck := BeginCall()
	other := make(chan Call)
	time.AfterFunc(longDrain/10, func() { other <- BeginCall() })
	PauseOtherCalls()
	ResumeOtherCalls(func() { (<-other).End() })
	start := time.Now()
	PauseOtherCalls()
	ResumeOtherCalls(func() {})
	if time.Since(start) >= longDrain {
		t.Error("the next pause waited for the same call again")
	}
	stuck.End()
	if pause.calls != 0 || pause.held != 0 || pause.overdue != 0 {
		t.Errorf("%d calls, %d held ones and %d overdue ones are left", pause.calls, pause.held, pause.overdue)
	}
}
