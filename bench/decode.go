package main

import (
	"fmt"
	"os"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/multicast"
)

func init() {
	register("decode", benchDecode)
	jobLists["decode"] = func(b *bench) []job { return newDecode(b).jobs() }
}

// decode measures the collectives of tensor-parallel decoding, between goroutine ranks on one device.
type decode struct {
	*bench
	scale  float64
	hidden int // the elements of a token
}

func benchDecode(b *bench) error {
	if err := b.dev.Require(gpumem.FeatureSharing); err != nil {
		b.add(row{Name: "Collectives in graphs", Verdict: notMeasured, Note: err.Error()})
		return nil
	}
	b.runJobs(newDecode(b).allow(33 * time.Second))
	return nil
}

func newDecode(b *bench) decode {
	d := decode{bench: b, scale: b.Scale}
	if !b.onGPU() { // The kernels' twins would take many minutes.
		d.scale = min(d.scale, 0.001)
	}
	d.hidden = bytesize.RoundUp(min(d.sized(8192), 8192), kernels.NormLanes)
	return d
}

func (d decode) sized(n int) int { return max(1, int(float64(n)*d.scale)) }

// allow adapts a limit that suits a GPU and the default options.
func (d decode) allow(limit time.Duration) time.Duration {
	if !d.onGPU() {
		limit *= 10
	}
	return time.Duration(float64(limit) * max(1, d.scale) * max(1, float64(d.Runs)/5))
}

func (d decode) jobs() []job {
	jobs := []job{d.sumJob(2, 6), d.sumJob(4, 9), d.sumJob(8, 11)}
	for _, tokens := range []int{1, 4, 8, 32} {
		jobs = append(jobs, d.fusedJob(2, tokens, 1.3), d.fusedJob(4, tokens, 1), d.fusedJob(8, tokens, 1))
	}
	for _, ranks := range []int{2, 4, 8} {
		jobs = append(jobs, d.prefillJob(ranks, d.sized(4096)), d.accuracyJob(ranks))
	}
	return append(jobs, d.replayJob(2, d.sized(50_000)), d.replayJob(4, d.sized(30_000)), d.replayJob(8, d.sized(20_000)))
}

// explain says what a timed row shows, and how a collective of size bytes ran.
func (d decode) explain(r row, shows string, info multicast.Info, size int) row {
	how := "one-shot"
	if size > info.OneLaunchLimit {
		how = "three launches"
	} else if size > info.OneShotLimit {
		how = "two-shot"
	}
	if !d.onGPU() {
		return r.noting("%s; the host device is no GPU", how)
	}
	return r.noting("%s; shows %s on one GPU with %s queues, not NVLink", how, shows, os.Getenv(queuesVariable))
}

func (d decode) shape(ranks, tokens int) string {
	return fmt.Sprintf("%d x %d bfloat16, %d ranks", tokens, d.hidden, ranks)
}
