package group

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/backends"
	"github.com/gpumem/gpumem/internal/ranks"
)

// Group is one rank's handle on a set of ranks.
type Group ranks.Group

func (g *Group) impl() *ranks.Group { return (*ranks.Group)(g) }

// Rank is this rank's number in the group, from 0. It is -1 for a nil group.
func (g *Group) Rank() int { return g.impl().Rank() }

// Size is the number of ranks.
func (g *Group) Size() int { return g.impl().Size() }

// JobRanks is each member's rank in the whole job, the group that [Join] or [Run] made.
func (g *Group) JobRanks() []int { return g.impl().JobRanks() }

// LocalRank is this rank's number among the whole job's ranks on its node.
func (g *Group) LocalRank() int { return g.impl().LocalRank() }

// String is such as "rank 1 of 4".
func (g *Group) String() string { return fmt.Sprintf("rank %d of %d", g.Rank(), g.Size()) }

// OpenDevice opens this rank's device: the one that $GPUMEM_DEVICE names, else the GPU numbered LocalRank, else the
// host device if there is no GPU. With more ranks than GPUs, the numbers wrap and ranks share. The caller closes it.
func (g *Group) OpenDevice(opts ...gpumem.Option) (*gpumem.Device, error) {
	if err := g.impl().Err(); err != nil {
		return nil, wrap("open this rank's device", err)
	}
	if strings.TrimSpace(os.Getenv("GPUMEM_DEVICE")) != "" {
		return gpumem.Open("", opts...)
	}
	devices, err := backends.List()
	if err != nil {
		return nil, wrap("list devices", err)
	}
	return gpumem.Open(deviceOf(g.LocalRank(), devices), opts...)
}

func deviceOf(localRank int, devices []driver.Info) string {
	gpus := slices.DeleteFunc(slices.Clone(devices), func(d driver.Info) bool { return !d.CUDA })
	if len(gpus) == 0 {
		return ""
	}
	return gpus[localRank%len(gpus)].Name()
}

// Barrier returns once every rank has called it. It does not wait for any stream.
func (g *Group) Barrier(ctx context.Context) error {
	return wrap("barrier", g.impl().Barrier(ctx, "Barrier"))
}

// Broadcast returns root's value, of up to 1 MiB, on every rank. The others' values are ignored.
func (g *Group) Broadcast(ctx context.Context, root int, value []byte) ([]byte, error) {
	value, err := g.impl().Broadcast(ctx, "Broadcast", root, value, nil)
	return value, wrap("broadcast", err)
}

// AllGather returns every rank's value, by rank. Each has any length up to 1 MiB.
func (g *Group) AllGather(ctx context.Context, value []byte) ([][]byte, error) {
	values, err := g.impl().Exchange(ctx, "AllGather", value, nil)
	return values, wrap("all-gather", err)
}

// Agree takes each rank's outcome of the named step. If any is an error, every rank gets one that names the lowest
// such rank and its reason, and the group goes on working.
//
// On that rank the error wraps the original. On the others errors.Is still finds errors.ErrUnsupported,
// gpumem.ErrOutOfMemory, gpumem.ErrDeviceLost, [ErrMismatch] and the errors of contexts.
func (g *Group) Agree(ctx context.Context, step string, outcome error) error {
	return wrap(step, g.impl().Agree(ctx, "Agree: "+step, outcome))
}

// Split makes a group of the ranks that give the same color, ordered by key and then by their rank here. A rank
// that gives a negative color joins none, and gets nil.
func (g *Group) Split(ctx context.Context, color, key int) (*Group, error) {
	child, err := g.impl().Split(ctx, ranks.Choice{Color: color, Key: key}, nil)
	return (*Group)(child), wrap("split a group", err)
}

// SplitRanks makes a group of the listed ranks, in that order, which must all give the same list. Other ranks may
// list another group. One that is not in its own list gets nil.
func (g *Group) SplitRanks(ctx context.Context, members []int) (*Group, error) {
	choice := ranks.Choice{Color: -1}
	err := checkDistinct("rank", members, g.Size())
	if key := slices.Index(members, g.Rank()); key >= 0 {
		choice = ranks.Choice{Color: members[0], Key: key, Members: members}
	}
	child, err := g.impl().Split(ctx, choice, err)
	return (*Group)(child), wrap("split a group", err)
}

// SplitAlong makes the groups of one axis of a layout, and returns this rank's. All must give the same layout.
func (g *Group) SplitAlong(ctx context.Context, layout Layout, axis Axis) (*Group, error) {
	var members []int
	layout, err := layout.fit(g.Size())
	if err == nil {
		members, err = layout.ranks(axis, g.Rank())
	}
	if err := g.impl().Same(ctx, "SplitAlong", fmt.Sprintf("the %v axis of %v", axis, layout), err); err != nil {
		return nil, wrap("split a group", err)
	}
	return g.SplitRanks(ctx, members)
}

// Fail fails the whole job in this rank's name, so that no rank goes on waiting for this one. It does nothing if
// the job has failed already.
func (g *Group) Fail(cause error) { _ = g.impl().Fail(cause) }

// Done is closed when the job fails or the group is closed.
func (g *Group) Done() <-chan struct{} { return g.impl().Done() }

// Err is nil until Done is closed. Then it wraps [ErrFailed] or gpumem.ErrClosed.
func (g *Group) Err() error { return wrap("group", g.impl().Err()) }

// Close leaves the group, and those split from it, without waiting for the other ranks. They can finish the calls
// that this rank has made; a further one fails the job. So does closing a group before the communicators and
// buffers that were made from it. Closing again, or closing nil, does nothing.
func (g *Group) Close() error { return wrap("close a group", g.impl().Close()) }
