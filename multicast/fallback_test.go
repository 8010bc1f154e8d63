package multicast

import (
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// unregistering is a GPU on a system that refuses to register host memory.
type unregistering struct{ driver.Device }

func (unregistering) RegisterWords(addr uintptr, size int) (driver.Words, error) {
	return driver.Words{Host: addr, Size: size, Refusal: driver.Unsupported("the test forbids registration")}, nil
}

func TestSignalsThroughTheCPUOnAGPU(t *testing.T) {
	if !testdev.OnGPU {
		t.Skip("GPUMEM_DEVICE names no GPU")
	}
	for kind, processes := range map[string]bool{"goroutines": false, "processes": true} {
		t.Run(kind, func(t *testing.T) {
			cfg := testranks.Config{Size: 2, Processes: processes, Timeout: 15 * time.Second}
			testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) {
				dev := testdev.OpenNamed(t, "", testdev.Options{Wrap: func(d driver.Device) driver.Device { return unregistering{d} }})
				p := newMulticastRank(t, r, dev)
				m := p.alloc(blockSize)
				if signals := m.Info().Signals; !strings.Contains(signals, "the CPU") {
					t.Errorf("signals go by %s", signals)
				}
				p.checkEverything(m, summable[:1])
			})
		})
	}
}
