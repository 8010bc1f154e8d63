package ranks

import (
	"context"
	"fmt"
	"strconv"
	"time"
)

// In a job that spans nodes, each rank raises a counter in the store and watches that of the next rank that has not
// left. Whoever finds a failure posts it under one key, which all read. The load on the store is thus linear in
// the ranks, and no clocks are compared.

const signedOff = "left"

// watchedRank is the rank whose heartbeat this one watches, with its last value.
type watchedRank struct {
	rank    int
	last    string
	silence silence
}

// silence is how long a peer has not been heard from.
type silence struct {
	length  time.Duration
	checked time.Time
}

func newSilence() silence { return silence{checked: time.Now()} }

// extendSilence fails the job once the silence is too long. Time for which this rank did not run hardly counts, so a
// job survives being suspended as a whole.
func (j *job) extendSilence(rank int, s *silence) {
	s.length += min(time.Since(s.checked), 2*j.heartbeatInterval())
	if s.checked = time.Now(); s.length > j.HeartbeatTimeout {
		_ = j.fail(rank, fmt.Errorf("it has given no sign of life for %v", j.HeartbeatTimeout))
	}
}

func (j *job) heartbeatInterval() time.Duration {
	return min(max(j.HeartbeatTimeout/10, time.Millisecond), time.Second)
}

// everyInterval calls step now and then at each heartbeat interval, until the job fails or this rank leaves.
func (j *job) everyInterval(step func()) {
	ticker := time.NewTicker(j.heartbeatInterval())
	defer ticker.Stop()
	for {
		step()
		select {
		case <-ticker.C:
		case <-j.healthy.Done():
			return
		case <-j.running.Done():
			return
		}
	}
}

func (j *job) runHeartbeat() {
	next := watchedRank{rank: (j.Rank + 1) % j.Size, silence: newSilence()}
	count, reached := 0, time.Now()
	j.everyInterval(func() {
		if err := j.heartbeatOnce(count, &next); err == nil {
			reached = time.Now()
		} else if j.running.Err() == nil && time.Since(reached) > j.HeartbeatTimeout {
			_ = j.fail(j.Rank, fmt.Errorf("it could not use the store for %v: %w", j.HeartbeatTimeout, err))
		}
		count++
	})
}

func (j *job) heartbeatOnce(count int, next *watchedRank) error {
	ctx, cancel := context.WithTimeout(j.running, j.HeartbeatTimeout)
	defer cancel()
	if err := j.Store.Set(ctx, j.rankKey("beat", j.Rank), []byte(strconv.Itoa(count))); err != nil {
		return err
	}
	if notice, found, err := j.Store.Get(ctx, j.key("failure", "first")); err != nil {
		return err
	} else if found {
		_ = j.handleFailure(j.Rank, notice)
		return nil
	}
	return j.watch(ctx, next)
}

func (j *job) watch(ctx context.Context, next *watchedRank) error {
	for next.rank != j.Rank {
		beat, _, err := j.Store.Get(ctx, j.rankKey("beat", next.rank))
		switch {
		case err != nil:
			return err
		case string(beat) == signedOff:
			*next = watchedRank{rank: (next.rank + 1) % j.Size, silence: newSilence()}
			continue
		case string(beat) != next.last:
			next.last, next.silence = string(beat), newSilence()
		default:
			j.extendSilence(next.rank, &next.silence)
		}
		break
	}
	return nil
}

// postFailure stores the job's first failure. It ignores errors: this rank's heartbeat stops too, which the others see.
func (j *job) postFailure(ctx context.Context, notice []byte) {
	if _, found, _ := j.Store.Get(ctx, j.key("failure", "first")); !found {
		_ = j.Store.Set(ctx, j.key("failure", "first"), notice)
	}
}

// signOff ends this rank's heartbeat. The last rank to do so clears them all.
func (j *job) signOff(ctx context.Context) {
	if j.Store.Set(ctx, j.rankKey("beat", j.Rank), []byte(signedOff)) != nil {
		return
	}
	for rank := range j.Size {
		if beat, _, _ := j.Store.Get(ctx, j.rankKey("beat", rank)); string(beat) != signedOff {
			return
		}
	}
	for rank := range j.Size {
		_ = j.Store.Delete(ctx, j.rankKey("beat", rank))
	}
	_ = j.Store.Delete(ctx, j.key("failure", "first"))
}
