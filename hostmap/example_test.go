package hostmap_test

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap"
)

func Example() {
	ctx := context.Background()
	dev := must(gpumem.Open(""))
	defer dev.Close()
	s := must(dev.NewStream())
	tables := must(hostmap.New(ctx, dev, hostmap.Config{}))
	routes := must(tables.Alloc(8))
	defer routes.Free()

	// The CPU writes the first half, and work on the device copies it to the second.
	must(routes.WriteAt([]byte{3, 1, 4, 1}, 0))
	if err := tables.Flush(ctx, routes.Range(0, 4)); err != nil {
		panic(err)
	}
	from, to := must(routes.Buffer().Slice(0, 4)), must(routes.Buffer().Slice(4, 4))
	if err := to.CopyFrom(s, from); err != nil {
		panic(err)
	}
	if err := tables.Fetch(ctx, s, routes.Range(4, 4)); err != nil {
		panic(err)
	}
	fmt.Printf("%d\n", must(routes.Bytes()))
	// Output: [3 1 4 1 3 1 4 1]
}
