package group

import (
	"context"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
)

func TestRanksTakeGPUsInTurn(t *testing.T) {
	gpu := driver.Traits{CUDA: true}
	devices := []driver.Info{{Backend: "cuda", Traits: gpu}, {Backend: "cuda", Ordinal: 1, Traits: gpu}, {Backend: "host"}}
	for rank, want := range []string{"cuda:0", "cuda:1", "cuda:0"} {
		if got := deviceOf(rank, devices); got != want {
			t.Errorf("rank %d gets %q", rank, got)
		}
	}
	if got := deviceOf(3, devices[2:]); got != "" {
		t.Errorf("with no GPU, a rank gets %q", got)
	}
}

func TestANamedDeviceIsEveryRanks(t *testing.T) {
	t.Setenv("GPUMEM_DEVICE", "host")
	err := Run(t.Context(), 2, func(_ context.Context, g *Group) error {
		dev, err := g.OpenDevice()
		if err == nil && dev.Info().Name != "host" {
			t.Errorf("%v has %s", g, dev.Info().Name)
		}
		dev.Close()
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}
