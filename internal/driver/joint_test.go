package driver

import (
	"errors"
	"testing"
	"time"
)

func TestJointLaunchesAndWaitsForTheDeviceTakeTurns(t *testing.T) {
	atOnce := func() bool { return true }
	began, release, ended := make(chan struct{}), make(chan struct{}), make(chan error)
	if !BeginJointLaunch(atOnce) {
		t.Fatal("a launch was refused with nothing in its way")
	}
	go func() { ended <- ApartFromJointLaunches(func() error { close(began); <-release; return nil }) }()
	select {
	case <-began:
		t.Fatal("a wait began during a joint launch")
	case <-time.After(20 * time.Millisecond):
	}
	if !BeginJointLaunch(atOnce) {
		t.Fatal("the second goroutine was kept out by a wait that has not begun")
	}
	EndJointLaunch()
	EndJointLaunch()
	<-began
	if BeginJointLaunch(atOnce) {
		t.Fatal("a launch began during a wait")
	}
	close(release)
	if err := <-ended; err != nil || !BeginJointLaunch(atOnce) {
		t.Fatalf("a launch was refused after a wait that gave %v", err)
	}
	EndJointLaunch()
}

// Frees on a busy GPU overlap, so a launch that needed a moment with none would wait until its group failed.
func TestOverlappingWaitsDoNotKeepALaunchOut(t *testing.T) {
	wait := func() (began chan struct{}, end func()) {
		began, release, ended := make(chan struct{}), make(chan struct{}), make(chan error)
		go func() { ended <- ApartFromJointLaunches(func() error { close(began); <-release; return nil }) }()
		return began, func() { close(release); <-ended }
	}
	for _, patient := range []bool{true, false} {
		began, endFirst := wait()
		<-began
		var endSecond func()
		admitted := BeginJointLaunch(func() bool {
			if endSecond != nil {
				return true
			}
			began, endSecond = wait()
			select {
			case <-began:
			case <-time.After(20 * time.Millisecond):
			}
			if patient {
				endFirst()
			}
			return !patient
		})
		if admitted != patient {
			t.Errorf("admitted is %v, want %v", admitted, patient)
		}
		if admitted {
			EndJointLaunch()
		} else if !patient {
			endFirst()
		}
		endSecond()
	}
}

func TestACallThatSeldomWaitsGoesAheadOfALongLaunch(t *testing.T) {
	BeginJointLaunch(func() bool { return true })
	defer EndJointLaunch()
	start := time.Now()
	err := PreferablyApartFromJointLaunches(func() error { return errors.ErrUnsupported })
	if held := time.Since(start); held < longJointLaunch || !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("it was held back for %v, and gave %v", held, err)
	}
}
