package share

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestFailingImportsLeakNothingWhileChildrenStart(t *testing.T) {
	r := newSharer(t)
	dev, drv, err := testdev.OpenWrapped("")
	r.OK(err)
	defer dev.Close()
	inherited := func() int { return bytes.Count(must.Get(exec.Command("ls", "/proc/self/fd").Output()), []byte("\n")) }
	failing := []string{"", "ImportPage", "Reserve", "Map", "GrantRead"}
	cycle := func(i int) {
		r.offer("x", 64, byte(i))
		client := must.Get(Attach(r.Ctx, dev, r.path))
		method := failing[i%len(failing)]
		drv.FailWhen(func(called string) error {
			if called == method {
				return faulty.ErrInjected
			}
			return nil
		})
		_, err := client.Take(r.Ctx, "x")
		if drv.FailWhen(nil); method == "" {
			r.OK(err)
		} else {
			r.Fails(err, faulty.ErrInjected)
		}
		r.OK(r.server.Withdraw("x"))
		r.OK(client.Close())
	}
	settle := func() {
		r.awaitStats(Stats{})
		must.Get(r.pool.Trim(r.Ctx, 0))
	}
	own := inherited()
	cycle(0)
	settle()
	before, free := r.holdings(), must.Get(r.Dev.Available())

	ctx, stop := context.WithCancel(r.Ctx)
	defer stop()
	var children errgroup.Group
	children.Go(func() error {
		for ctx.Err() == nil {
			if count := inherited(); count != own {
				return fmt.Errorf("a child has %d descriptors, and had %d before anything was shared", count, own)
			}
		}
		return nil
	})
	cycles := 1000
	if testing.Short() || !r.OnHost() {
		cycles = 100
	}
	for i := range cycles {
		cycle(i)
	}
	stop()
	r.OK(children.Wait())
	settle()
	testkit.Eventually(r, "everything is back", func() bool { return r.holdings().within(before) })
	// Other processes change a GPU's free memory.
	if now := must.Get(r.Dev.Available()); r.OnHost() && now != free {
		t.Errorf("%d bytes are free, and %d were", now, free)
	}
	if r.OK(dev.Close()); len(drv.Outstanding()) > 0 {
		t.Errorf("the client left %q", drv.Outstanding())
	}
}
