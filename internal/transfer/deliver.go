package transfer

import "github.com/gpumem/gpumem/internal/driver"

// Converter writes a source's bytes to its target in another type or layout. Its methods take whole elements, at any
// address, that start at byte at of the source. Several goroutines call them at once.
type Converter interface {
	// Queue is for a target in GPU memory. It queues work that reads pinned, and refuses a capturing stream.
	Queue(pinned []byte, at int) error
	// Write is for any other target, and has finished on return.
	Write(data []byte, at int)
}

// queueStaged queues the work that takes bytes of a slot to a target in GPU memory. The caller notes it on the slot.
func (l *Loader) queueStaged(job *load, at int, pinned []byte) error {
	if job.src.Converter != nil {
		return job.src.Converter.Queue(pinned, at)
	}
	return l.engine.queueCopy(job.dst.Timeline, job.dst.plus(at).Addr, addrOf(pinned), len(pinned))
}

// send is queueStaged for all of a staging buffer.
func (l *Loader) send(job *load, at int, stage stagingBuffer) error {
	return l.engine.noteSent(stage, l.queueStaged(job, at, stage.bytes()))
}

// deliver takes at most a slot's bytes, in memory that is not pinned, to a target of any kind.
func (l *Loader) deliver(job *load, at int, data []byte) error {
	if job.dst.Kind != driver.GPU {
		return l.writeOnCPU(job, at, data)
	}
	stage, err := l.engine.pinned.acquire(l.ctx, job.dst.Timeline, len(data))
	if err != nil {
		return err
	}
	defer l.engine.pinned.release(stage)
	copy(stage.bytes(), data)
	return l.send(job, at, stage)
}

func (l *Loader) writeOnCPU(job *load, at int, data []byte) error {
	if err := job.ready.Await(l.ctx); err != nil {
		return err
	}
	if job.src.Converter != nil {
		job.src.Converter.Write(data, at)
	} else {
		copy(driver.Bytes(job.dst.plus(at).Addr, len(data)), data)
	}
	return nil
}
