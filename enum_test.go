package gpumem_test

import (
	"encoding/json"
	"testing"

	"github.com/gpumem/gpumem"
)

func TestEnumsTravelByName(t *testing.T) {
	r := newPair(t)
	type setting struct {
		Kinds      []gpumem.Kind
		Strategies []gpumem.Strategy
	}
	want := setting{
		[]gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed},
		[]gpumem.Strategy{gpumem.Pool, gpumem.DriverPool, gpumem.Direct},
	}
	text := need(json.Marshal(want))(t)
	r.equal("JSON", string(text), `{"Kinds":["gpu","host","pinned","managed"],"Strategies":["pool","driver","direct"]}`)
	var got setting
	r.OK(json.Unmarshal(text, &got), got.Kinds[0].UnmarshalText([]byte("GPU")))
	r.refused(got.Kinds[1].UnmarshalText([]byte("cpu")), `"cpu" is not a kind`, "gpu, host, pinned, managed")
	r.equal("read back", got, want)
	r.refused(errorOf(gpumem.Strategy(3).MarshalText()), "Strategy(3) is not a strategy")
	r.equal("advice", []gpumem.Advice{gpumem.NoAdvice, gpumem.PreferHost, gpumem.AccessedByHost, 6}, "[no advice prefer host accessed by host Advice(6)]")
}
