package core

import "errors"

// AllocIdle returns memory on which no work is queued, and that is reused only once its own work has finished.
// It is for GPU memory that the CPU writes too, where stream order is not enough.
func (a *Allocator) AllocIdle(size int) (Buffer, error) {
	if err := a.enter(); err != nil {
		return Buffer{}, err
	}
	defer a.exit()
	if err := errors.Join(CheckSize("the size", size), a.dev.latch.Err()); err != nil {
		return Buffer{}, err
	}
	if err := a.askObservers(size); err != nil {
		return Buffer{}, err
	}
	m, err := a.takeOrRetry(a.shared, nil, Need{Size: size})
	if err != nil {
		return Buffer{}, err
	}
	return a.shared.start(nil, m), nil
}
