package soak

import (
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"strings"
	"testing"
	"time"
)

// census is the process's goroutines and, on Linux, its descriptors.
type census struct {
	goroutines  int
	descriptors []string
}

func takeCensus() census {
	c := census{goroutines: runtime.NumGoroutine()}
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			c.descriptors = append(c.descriptors, target)
		}
	}
	return c
}

// expectReturn gives goroutines that have been told to end the time to do so.
func (c census) expectReturn(t *testing.T) {
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(time.Millisecond) {
		now := takeCensus()
		if now.goroutines <= c.goroutines && len(now.descriptors) <= len(c.descriptors) {
			return
		}
		if time.Now().After(deadline) {
			var stacks strings.Builder
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1) // A Builder takes all.
			t.Fatalf("the process went from\n%+v to\n%+v\n%s", c, now, &stacks)
		}
	}
}
