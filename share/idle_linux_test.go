package share

import (
	"syscall"
	"testing"
	"time"
)

// BenchmarkIdleWaits reports the processor time that sixteen streams take while they wait for a signal.
func BenchmarkIdleWaits(b *testing.B) {
	r := newSharer(b)
	for range 16 {
		owner, _ := r.pair()
		r.OK(owner.Wait(owner.s))
	}
	used := func() time.Duration {
		var usage syscall.Rusage
		r.OK(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	time.Sleep(time.Second)
	before := used()
	for b.Loop() {
		time.Sleep(100 * time.Millisecond)
	}
	b.ReportMetric(100*float64(used()-before)/float64(b.Elapsed()), "%core")
	r.OK(r.server.Close())
}
