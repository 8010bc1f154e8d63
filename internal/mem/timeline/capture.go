package timeline

// Freeze readies the stream for a graph capture. It records a fence that also covers every ticket taken before Thaw,
// so that nobody needs to touch the stream, or to wait for the capture. Until then, work that is queued must go into
// the graph, and QueueUncaptured, Sync and Seal fail.
func (t *Timeline) Freeze() (err error) {
	t.events.engines.beginCapture(false)
	defer func() {
		if err != nil {
			t.events.engines.endCapture(false)
		}
	}()
	_ = t.poll() // It only keeps fences from piling up.
	t.use.Lock()
	defer t.use.Unlock()
	if t.sealed {
		return errStreamClosed
	}
	// recordFence uses up one number. The fence gets the next, which is that of every ticket taken during the capture.
	if err := t.recordFence(t.Ticket() + 1); err != nil {
		return err
	}
	t.frozen = true
	return nil
}

// Thaw ends a successful Freeze.
func (t *Timeline) Thaw() {
	t.events.engines.endCapture(false)
	t.use.Lock()
	defer t.use.Unlock()
	t.issued.Add(1)
	t.frozen = false
}

// RefuseCapture returns ErrCapturing if the stream is capturing, whoever began that. It asks the driver.
func (t *Timeline) RefuseCapture() error {
	if _, err := t.Enter(); err != nil {
		return err
	}
	defer t.Exit()
	return t.refuseCapture()
}

// refuseCapture keeps housekeeping off a capturing stream, where it would break the capture.
func (t *Timeline) refuseCapture() error {
	if t.frozen {
		return ErrCapturing
	}
	return t.refuseForeignCapture()
}

func (t *Timeline) refuseForeignCapture() error {
	capturing, err := t.dev.Capturing(t.stream)
	if err == nil && capturing {
		return ErrCapturing
	}
	return err
}
