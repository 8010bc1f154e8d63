package spin

import (
	"runtime"
	"sync"
	"testing"
)

func TestMutexExcludes(t *testing.T) {
	const workers, rounds = 16, 20_000
	var (
		mu            Mutex
		first, second int
		group         sync.WaitGroup
	)
	for range workers {
		group.Go(func() {
			for round := range rounds {
				mu.Lock()
				first++
				if round%1000 == 0 {
					runtime.Gosched() // as if the holder were preempted
				}
				second = first
				mu.Unlock()
			}
		})
	}
	group.Wait()
	if first != workers*rounds || second != first {
		t.Errorf("the counters are %d and %d, want %d", first, second, workers*rounds)
	}
}
