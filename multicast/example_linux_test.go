package multicast_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/multicast"
)

func Example() {
	err := group.Run(context.Background(), 3, func(ctx context.Context, g *group.Group) error {
		dev, err := g.OpenDevice()
		if err != nil {
			return err
		}
		defer dev.Close()
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		m, x, err := multicast.AllocTensor(ctx, g, dev, dtype.Float32, []int{2})
		if err != nil {
			return err
		}
		values := []float32{1, float32(g.Rank())}
		err = errors.Join(gpumem.Upload(ctx, s, x, values), m.AllReduce(s, x), gpumem.Download(ctx, s, values, x))
		if err == nil && g.Rank() == 0 {
			fmt.Println(values)
		}
		return errors.Join(err, m.Close(ctx))
	})
	if err != nil {
		fmt.Println(err)
	}
	// Output: [3 3]
}
