//go:build gpumem_invariants

package lockrank

import (
	"fmt"
	"strings"
	"testing"
)

func panicOf(fn func()) (text string) {
	defer func() { text = fmt.Sprint(recover()) }()
	fn()
	return ""
}

func TestLocksOutOfOrderPanic(t *testing.T) {
	var (
		stream       Mutex[Stream]
		handle       RWMutex[StreamHandle]
		shard, other Spin[Shard]
	)
	stream.Lock()
	handle.RLock()
	shard.Lock()
	stream.Unlock()
	for _, c := range []struct {
		take func()
		want string
	}{
		{stream.Lock, "lockrank.Stream is taken while lockrank.StreamHandle is held"},
		{handle.RLock, "lockrank.StreamHandle is taken while lockrank.StreamHandle is held"},
		{other.Lock, "lockrank.Shard is taken while lockrank.Shard is held"},
		{stream.Unlock, "does not hold it"},
	} {
		if got := panicOf(c.take); !strings.Contains(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}

	// What this goroutine holds does not bind another.
	elsewhere := make(chan string)
	go func() { elsewhere <- panicOf(func() { stream.Lock(); defer stream.Unlock() }) }()
	if got := <-elsewhere; got != "<nil>" {
		t.Errorf("another goroutine got %q", got)
	}
	shard.Unlock()
	handle.RUnlock()
}
