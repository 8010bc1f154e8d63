package ranks

import (
	"context"
	"errors"
	"fmt"
)

// AllGatherDescriptors gives every member, by rank, its own copies of the descriptors that each member gives: none,
// or up to MaxDescriptors. This rank's are copied too, so the caller closes fds, and the whole result with
// CloseDescriptors. The copies are closed on exec. Errors are as for Exchange, and leave nothing open.
func (g *Group) AllGatherDescriptors(ctx context.Context, call string, fds []int, stepErr error) (all [][]int, err error) {
	err = g.withLock(ctx, func(ctx context.Context) error {
		all = make([][]int, len(g.members))
		if stepErr == nil {
			all[g.rank], stepErr = g.copyForPassing(fds)
		}
		if _, err := g.round(ctx, call, nil, stepErr); err != nil {
			return err
		}
		lost, err := g.passDescriptors(ctx, all)
		if err != nil {
			return err
		}
		_, err = g.round(ctx, call+": descriptors received", nil, lost)
		return err
	})
	if err != nil {
		CloseDescriptors(all...)
		return nil, err
	}
	return all, nil
}

func (g *Group) copyForPassing(fds []int) (copies []int, err error) {
	switch {
	case len(fds) > MaxDescriptors:
		return nil, fmt.Errorf("%d descriptors are more than the %d that one call passes", len(fds), MaxDescriptors)
	case !g.OneNode() || g.Size() > 1 && g.job.links[g.members[(g.rank+1)%g.Size()]] == nil:
		return nil, fmt.Errorf("descriptors pass only between the ranks of one Linux node: %w", errors.ErrUnsupported)
	}
	for _, fd := range fds {
		dup, err := duplicate(fd)
		if err != nil {
			return copies, fmt.Errorf("descriptor %d: %w", fd, err)
		}
		copies = append(copies, dup)
	}
	return copies, nil
}

// passDescriptors fills in the other members' entries. lost is a failure that leaves the ranks in step.
func (g *Group) passDescriptors(ctx context.Context, all [][]int) (lost, err error) {
	topic := g.topic(g.calls) + ".descriptors"
	for rank, peer := range g.members {
		if rank == g.rank {
			continue
		}
		if err := g.job.links[peer].send(ctx, frame{kind: frameMessage, topic: topic, fds: all[g.rank]}); err != nil {
			_ = g.Fail(fmt.Errorf("it could not send descriptors to rank %d: %w", peer, err))
		}
	}
	// Even after a failure each message is asked for, so that one that comes later is closed.
	for rank, peer := range g.members {
		if rank == g.rank {
			continue
		}
		f, receiveErr := g.job.receive(ctx, peer, topic, 0)
		if receiveErr != nil {
			err = g.Fail(fmt.Errorf("it got no descriptors from rank %d: %w", peer, receiveErr))
		}
		if all[rank] = f.fds; f.dropped {
			lost = errors.New("it has too many open files to receive descriptors; raise the limit (ulimit -n)")
		}
	}
	return lost, err
}
