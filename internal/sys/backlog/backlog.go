// Package backlog remembers releases that failed, so that one failed driver call does not become a leak.
package backlog

import (
	"errors"
	"sync"
)

// Backlog is a list of releases to try again. The zero value is empty.
type Backlog struct {
	mu     sync.Mutex
	failed []func() error
}

// Do calls release, and keeps it for Retry if it fails.
func (b *Backlog) Do(release func() error) {
	if release() != nil {
		b.Add(release)
	}
}

// Add keeps release for Retry without calling it.
func (b *Backlog) Add(release func() error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.failed = append(b.failed, release)
}

// Retry calls the kept releases in their order, keeps those that fail again, and returns their errors.
func (b *Backlog) Retry() error {
	b.mu.Lock()
	failed := b.failed
	b.failed = nil
	b.mu.Unlock()

	var errs []error
	for _, release := range failed {
		if err := release(); err != nil {
			errs = append(errs, err)
			b.Add(release)
		}
	}
	return errors.Join(errs...)
}

// Steps is releases that depend on one another, in the order in which their objects were made.
type Steps []func() error

// Add appends the release of a newer object.
func (s *Steps) Add(step func() error) { *s = append(*s, step) }

// Run works from the newest and stops at a failure, from which it can be run again.
func (s *Steps) Run() error {
	for last := len(*s) - 1; last >= 0; last-- {
		if err := (*s)[last](); err != nil {
			return err
		}
		*s = (*s)[:last]
	}
	return nil
}
