//go:build linux

package userbuf_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/userbuf"
)

// fillOnSwitch acquires count buffers on a stand-in whose switch has room for some multicast objects.
func fillOnSwitch(t *testing.T, objects, size, count int, check func(userbuf.Stats) bool) {
	if testdev.OnGPU {
		t.Skip("the stand-in tells nothing of the GPU")
	}
	cuda := standin.New(t, standin.Config{GPUs: 2})
	cuda.SetSwitch(standin.Working)
	cuda.SetSwitchSlots(objects)
	testranks.Run(t, testranks.Config{Size: 2}, func(t *testing.T, r *testranks.Rank) {
		g := newPoolRank(t, r, testdev.OpenNamed(t, fmt.Sprint("cuda:", r.Rank()), testdev.Options{Library: cuda.Path}))
		p := g.pool(userbuf.Config{BufferSize: size})
		var live []gpumem.Tensor
		for i := range count {
			live = append(live, g.acquire(p, g.S, 16, i))
		}
		g.sum(p, live[0], 1)
		g.sum(p, live[count-1], 2)
		if stats := p.Stats(); !check(stats) {
			g.Errorf("got %v", stats)
		}
		var err error
		for _, x := range live {
			err = errors.Join(err, x.Free())
		}
		g.OK(errors.Join(err, p.Close(g.Ctx)))
	})
}

func TestAPoolTakesFewMulticastObjects(t *testing.T) {
	onSwitch := func(s userbuf.Stats) bool { return s.Path == "multicast switch" }
	t.Run("small slots", func(t *testing.T) { fillOnSwitch(t, 2, 1024, 1000, onSwitch) })
	t.Run("large slots", func(t *testing.T) { fillOnSwitch(t, 3, 33<<20, 4, onSwitch) })
}

func TestAPoolOutgrowsTheSwitch(t *testing.T) {
	fillOnSwitch(t, 1, 1024, 9, func(s userbuf.Stats) bool {
		return s.Path == "multicast peer" && strings.Contains(s.Reason, "the switch is probably full")
	})
}
