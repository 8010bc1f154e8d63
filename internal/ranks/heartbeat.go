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

// watchedRank is the rank whose heartbeat this one watches: its last value, and when that was first seen.
type watchedRank struct {
	rank  int
	last  string
	since time.Time
}

func (j *job) heartbeatInterval() time.Duration {
	return min(max(j.HeartbeatTimeout/10, time.Millisecond), time.Second)
}

func (j *job) runHeartbeat() {
	ticker := time.NewTicker(j.heartbeatInterval())
	defer ticker.Stop()
	next := watchedRank{rank: (j.Rank + 1) % j.Size, since: time.Now()}
	reached := time.Now()
	for count := 0; ; count++ {
		if err := j.heartbeatOnce(count, &next); err == nil {
			reached = time.Now()
		} else if j.running.Err() == nil && time.Since(reached) > j.HeartbeatTimeout {
			_ = j.fail(j.Rank, fmt.Errorf("it could not use the store for %v: %w", j.HeartbeatTimeout, err))
		}
		select {
		case <-ticker.C:
		case <-j.healthy.Done():
			return
		case <-j.running.Done():
			return
		}
	}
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
			*next = watchedRank{rank: (next.rank + 1) % j.Size, since: time.Now()}
			continue
		case string(beat) != next.last:
			next.last, next.since = string(beat), time.Now()
		case time.Since(next.since) > j.HeartbeatTimeout:
			_ = j.fail(next.rank, fmt.Errorf("it has given no sign of life for %v", j.HeartbeatTimeout))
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
