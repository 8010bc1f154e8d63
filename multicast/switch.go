package multicast

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
)

func (r *region) team(size int) driver.Team {
	return driver.Team{Devices: r.ranks, Size: size, Fabric: r.info.Handles == Fabric}
}

func (b *builder) setUpSwitch() error {
	if b.info.Path != Switch {
		return nil
	}
	before := len(b.undo)
	err := b.bindSwitch()
	if err == nil {
		err = b.verifySwitch()
	}
	if err == nil {
		return nil
	}
	// If the self-test may still be running, the multicast object stays until the region is released.
	if b.stream.Sync(b.ctx) == nil {
		b.dev.Undo(slices.Clone(b.undo[before:]))
		b.undo = b.undo[:before]
	}
	if err := b.fallBack(err); err != nil {
		return err
	}
	b.dev.Logger().Warn("multicast memory takes the peer path, though there is a switch", "reason", b.info.Reason)
	// A failed bind can break the CUDA context, so check that streams still work.
	return b.agree("go on without the switch", b.stream.Sync(b.ctx))
}

// bindSwitch binds and maps only once every rank has joined, because until then those calls block, beyond the reach
// of any deadline.
func (b *builder) bindSwitch() error {
	r := b.region
	var object driver.Page
	join := func(_ int, page driver.Page) error {
		object = page
		r.onRelease(func() error { return r.extensions().ReleasePage(page) })
		return r.extensions().JoinMulticast(page)
	}
	var err error
	if b.rank == 0 {
		if object, err = b.extensions().CreateMulticast(b.team(b.stride)); err == nil {
			err = join(0, object)
		}
	}
	if err := b.exchangePages("join the multicast object", object, explainFullSwitch(err), join); err != nil {
		return err
	}
	if err = b.extensions().BindMulticast(object, b.page, b.stride); err == nil {
		r.onRelease(func() error { return r.extensions().UnbindMulticast(object, r.stride) })
		err = b.mapAt(b.ranks, object)
	}
	return b.agree("bind the multicast object", explainFullSwitch(err))
}

// explainFullSwitch names the usual reason for "out of memory" once the blocks themselves exist.
func explainFullSwitch(err error) error {
	if !errors.Is(err, driver.ErrOutOfMemory) {
		return err
	}
	return fmt.Errorf("%w; the switch is probably full: it holds 128 multicast objects, for all processes and NCCL together; "+
		"make fewer and larger allocations, or give some WithPath(Peer)", err)
}
