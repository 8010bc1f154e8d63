// Package ops queues work on buffers: copies, batches, fills, transfers, copies between devices and kernel launches.
// It also opens devices, since a device needs this package's state as well as package core's.
//
// Each operation acquires its buffers, which checks their handles and notes the stream as a user, queues its work, and
// releases them. Of the ranked locks it holds only the timeline's, which keeps the stream's handle valid.
package ops

import (
	"context"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/transfer"
)

// state is what this package keeps for one device.
type state struct {
	dev       *core.Device
	staging   *core.Allocator // pinned tables and patterns, which the CPU writes during the call
	transfers *transfer.Engine
	code      loadedCode
	peers     peerPaths
}

func newState(d *core.Device) core.Operations {
	return &state{
		dev: d, staging: d.NewInternalPool("staging", driver.Pinned), transfers: transfer.New(d.Driver(), transfer.Defaults()),
		code: loadedCode{builtin: kernels.NewLoader(d.Driver(), d.Info()), open: map[*Module]struct{}{}},
	}
}

func stateOf(d *core.Device) *state { return d.Operations().(*state) }

// StagingBytes implements core.Operations.
func (st *state) StagingBytes() int { return st.staging.Reserved() + st.transfers.PinnedBytes() }

// TrimStaging implements core.Operations.
func (st *state) TrimStaging(ctx context.Context) error {
	if err := st.dev.Enter(); err != nil {
		return err
	}
	defer st.dev.Exit()
	if err := st.transfers.Trim(ctx); err != nil {
		return err
	}
	_, err := st.staging.Trim(ctx, 0)
	return err
}

// Close implements core.Operations.
func (st *state) Close() error {
	err := core.AwaitAll(st.transfers.Marks())
	if err == nil {
		st.transfers.Close(st.dev.Releases())
	}
	st.code.unloadAll(st.dev.Releases())
	return err
}
