package cabi

import (
	"slices"
	"sync"
)

// maxThreads is how many threads' failures are kept. Nothing tells us that a thread has ended.
const maxThreads = 256

// failures has the latest of each thread, oldest first.
type failures struct {
	mu   sync.Mutex
	list []failure
}

type failure struct {
	thread int
	err    error
}

func (f *failures) note(thread int, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.list = slices.DeleteFunc(f.list, func(old failure) bool { return old.thread == thread }); len(f.list) == maxThreads {
		f.list = slices.Delete(f.list, 0, 1)
	}
	f.list = append(f.list, failure{thread, err})
}

func (f *failures) of(thread int) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if at := slices.IndexFunc(f.list, func(old failure) bool { return old.thread == thread }); at >= 0 {
		return f.list[at].err
	}
	return nil
}

func (f *failures) latest() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.list) == 0 {
		return nil
	}
	return f.list[len(f.list)-1].err
}
