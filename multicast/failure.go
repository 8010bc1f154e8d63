package multicast

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ranks"
)

const (
	// ackTimeout is how long the other ranks of a node have to mark their streams, before they count as dead too.
	ackTimeout = 2 * time.Second
	// releaseLead is added to a counter to pass every queued wait. It is small enough that the GPU's cyclic comparison
	// still sees the result as greater.
	releaseLead = 1 << 30
)

// waitReleaser releases this rank's waits after a failure.
type waitReleaser struct {
	streams []driver.Stream // that store the words, where the CPU cannot
	start   sync.Once

	mu    sync.Mutex // held while the words are touched
	ended bool       // the region is being released
}

// err is nil while the memory can be used.
func (r *region) err() error {
	if err := r.failure.Load(); err != nil {
		return *err
	}
	return r.g.Err()
}

// fail fails the group, when this rank cannot queue what the others expect. It returns the group's failure, which may
// be an earlier one.
func (r *region) fail(cause error) error {
	if r.ranks > 1 {
		cause = r.g.Fail(cause)
	}
	r.abort(cause)
	return r.err()
}

func (r *region) failIf(cause error) error {
	if cause == nil {
		return nil
	}
	return r.fail(cause)
}

// watch registers the callbacks for a failed group and a lost device. It can be the last step of building, since until
// then no stream waits for another rank.
func (b *builder) watch() error {
	b.onRelease(b.stopReleaser)
	forgetFailure, err := b.g.OnFailure(b.abort)
	if err != nil {
		return err
	}
	forgetEnding := b.g.OnEnding(b.announceEnd)
	g := b.g
	forgetLoss := b.driver().Latch().OnTrip(func(lost error) {
		if g.Size() > 1 { // The others would wait for ever for what this rank has queued.
			_ = g.Fail(lost)
		}
	})
	forgetProbe := b.dev.AddProbe(b.catchUp)
	b.unwatch = func() {
		forgetProbe()
		forgetLoss()
		forgetFailure()
		forgetEnding()
	}
	return nil
}

// abort marks the memory's streams as failed, and starts to release their waits in the background.
func (r *region) abort(cause error) {
	r.releaser.start.Do(func() {
		r.failure.Store(&cause)
		r.owner.Fail(cause)
		r.withWords(r.acknowledge)
		r.withWords(r.postFailure)
		go r.releaseWaits(cause)
	})
}

// withWords calls fn and reports true, unless the signal words are being unmapped.
func (r *region) withWords(fn func()) bool {
	r.releaser.mu.Lock()
	defer r.releaser.mu.Unlock()
	if !r.releaser.ended {
		fn()
	}
	return !r.releaser.ended
}

func (r *region) acknowledge() {
	if r.shared != nil {
		r.shared.failureAck(r.rank).Store(1)
	}
}

func (r *region) postFailure() {
	if r.shared != nil && errors.Is(r.g.Err(), ranks.ErrFailed) {
		r.shared.failed().Store(1)
	}
}

// catchUp learns of a failure that another rank has posted. A rank that was stopped, and so taken for dead, would
// otherwise pass its waits on the signals of released work, and take that work's data for good. It also learns of a
// mismatch that a kernel has found.
func (r *region) catchUp() {
	var posted, mismatch bool
	r.withWords(func() {
		if r.shared != nil {
			posted, mismatch = r.shared.failed().Load() != 0, r.shared.mismatch().Load() != 0
		}
	})
	if !posted && !mismatch {
		return
	}
	if mismatch && r.err() == nil {
		_ = r.fail(fmt.Errorf("%w: their streams ran different collectives on multicast memory", ranks.ErrMismatch))
	}
	if r.err() == nil {
		select {
		case <-r.g.Done(): // Its notice names the cause.
		case <-time.After(ackTimeout):
			_ = r.fail(errors.New("the other ranks have given up on it"))
		}
	}
	if err := r.err(); err != nil {
		r.owner.Fail(err) // The group's callback may not have run yet.
	}
}

func (r *region) stopReleaser() error {
	r.withWords(func() {
		r.acknowledge()
		r.releaser.ended = true
	})
	return nil
}

// releaseWaits first lets the others mark their streams, because released work writes wrong data to their blocks and
// then signals them. It stores again and again, since work that was already queued lowers a word when it runs.
func (r *region) releaseWaits(cause error) {
	r.g.AwaitFailurePropagation()
	for start, acked := time.Now(), false; time.Since(start) < ackTimeout; time.Sleep(time.Millisecond) {
		if !r.withWords(func() { acked = r.allAcknowledged(cause) }) || acked {
			break
		}
	}
	const shortest = 10 * time.Microsecond
	longest, lowered := 50*time.Millisecond, false
	if r.shared == nil && r.entry != nil { // Each queued collective needs two rounds, and the CPU cannot see that.
		longest = time.Millisecond
	}
	for pause := shortest; r.withWords(func() { lowered = r.raiseWords() }); pause = min(2*pause, longest) {
		if lowered {
			pause = shortest
		}
		time.Sleep(pause)
	}
}

// allAcknowledged reports whether every rank of the node has marked its streams. It skips the rank that caused the
// failure, which is dead or knows already.
func (r *region) allAcknowledged(cause error) bool {
	failure, named := errors.AsType[*ranks.FailureError](cause)
	for rank, inJob := range r.g.JobRanks() {
		if r.shared != nil && r.shared.failureAck(rank).Load() == 0 && (!named || inJob != failure.Rank) {
			return false
		}
	}
	return true
}

// raiseWords sets every word that this rank's streams wait on high enough for the waits to pass. It reports whether it
// saw that work had lowered one.
func (r *region) raiseWords() (lowered bool) {
	stores := []driver.WordOp{{Offset: r.offset(r.rank, r.rank, alarmWord), Value: 1}}
	raise := func(offset int, seq *sequence) {
		stores = append(stores, driver.WordOp{Offset: offset, Value: seq.count.Load() + releaseLead})
	}
	for rank := range r.ranks {
		raise(r.offset(r.rank, rank, barrierWord), &r.barriers)
		raise(r.offset(r.rank, rank, signalWord), &r.awaited[rank])
		raise(r.receipt(rank, barrierWord), &r.barriers)
		raise(r.receipt(rank, signalWord), &r.sent[rank])
		stores = append(stores, driver.WordOp{Offset: r.offset(r.rank, rank, arrivedWord), Value: 1},
			driver.WordOp{Offset: r.offset(r.rank, rank, finishedWord), Value: 1})
	}
	if r.shared != nil {
		lowered = slices.ContainsFunc(stores, func(op driver.WordOp) bool { return r.shared.word(op.Offset).Load() != op.Value })
		driver.RunWordOps(r.words.Host, stores, r.driver().Latch())
	}
	for _, s := range r.releaser.streams {
		if idle, _ := r.driver().StreamIdle(s); idle {
			_ = r.driver().QueueWords(s, r.words, stores) // The next round tries again.
		}
	}
	return lowered
}

// addReleaseStreams makes two streams of the highest priority, since one may share a hardware queue with a stream
// that waits.
func (r *region) addReleaseStreams() error {
	for range 2 {
		s, err := r.driver().NewStream(math.MinInt16)
		if err != nil {
			return err
		}
		r.releaser.streams = append(r.releaser.streams, s)
		r.onRelease(func() error { return r.driver().DestroyStream(s) })
		r.onRelease(func() error { return r.awaitIdle(s) })
	}
	return nil
}

func (r *region) awaitIdle(s driver.Stream) error {
	for ; ; time.Sleep(time.Millisecond) {
		idle, err := r.driver().StreamIdle(s)
		if idle || errors.Is(err, driver.ErrDeviceLost) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
