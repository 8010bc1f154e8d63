package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/ranks/libnccl"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

var (
	errNoComm = errors.New("the communicator is nil; get one from New")
	errClosed = fmt.Errorf("the communicator is %w", gpumem.ErrClosed)

	errStillCaptured = errors.New("NCCL has not freed the communicator, and will not while a graph that holds its work exists; " +
		"destroy the other library's graphs, and close those of this process's other ranks, first")
)

// Comm is one rank's communicator. Any goroutine may use it, but all ranks must start collectives in the same order.
type Comm struct {
	lib     *libnccl.Library
	dev     *core.Device
	group   *ranks.Group // its own, so that its calls never mix with the user's
	info    Info
	checked bool
	float8  bool // whether every rank's GPU can reduce it
	// publicHandle is the handle, for reading without sem.
	publicHandle uintptr

	// turn is a lock, held while a call or a graph's launch is being queued. NCCL orders the two only if they do not overlap.
	// It comes before sem, and an abort does not need it.
	turn          chan struct{}
	sem           chan struct{} // a lock, held through each NCCL call
	handle        libnccl.Comm  // under sem; 0 once destroyed or aborted
	registrations []*Registration
	aborted       bool // under sem

	mu           sync.Mutex
	err          error         // why it takes no more work
	ended        chan struct{} // closed when err is set
	freed        chan struct{} // closed after that, once NCCL has let go of everything
	pending      []*work
	abandoned    error        // why pending was dropped before it had finished
	graphs       []*graphPart // the open ones that hold its work
	noMoreGraphs bool
	wake         chan struct{}
	workers      sync.WaitGroup
	closing      sync.Once
	unhookDev    func()
	unhookJob    func()
}

// Info describes a communicator.
type Info struct {
	Rank, Size int
	// Library is what was loaded, and Version its release, such as "2.28.9".
	Library, Version string
	// SharedGPU means that some ranks share a GPU, so NCCL takes them for separate machines and uses sockets.
	SharedGPU bool

	_ [0]func()
}

// New makes a communicator of g's ranks, each on its own dev. It is collective: if it fails on one rank it fails on
// all. ctx bounds only this call. Close the communicator before g. For the host device, or a library that is
// missing or too old, the error wraps errors.ErrUnsupported.
//
// If ranks are processes that share a GPU, New sets NCCL_HOSTID in their environment, and on one machine also
// NCCL_SOCKET_IFNAME and NCCL_IB_DISABLE. That works only before the process's first communicator. Loading
// an NCCL before 2.23 sets NCCL_P2P_DIRECT_DISABLE, without which ranks of one process cannot use pool memory.
// Loading any release sets NCCL_GRAPH_REGISTER to 0, without which graphs cannot.
func New(ctx context.Context, g *group.Group, dev *gpumem.Device, opts ...Option) (*Comm, error) {
	const operation = "communicator"
	s := callargs.Apply(settings{}, opts)
	lib, err := s.load(dev)
	own, err := (*ranks.Group)(g).Split(ctx, ranks.Choice{}, err)
	if err != nil {
		return nil, wrap(operation, err)
	}
	c := &Comm{
		lib: lib, dev: (*core.Device)(dev), group: own, checked: s.checked,
		info: Info{Rank: own.Rank(), Size: own.Size(), Library: lib.Path, Version: lib.Version.String()},
		sem:  make(chan struct{}, 1), ended: make(chan struct{}), freed: make(chan struct{}),
		turn: make(chan struct{}, 1), wake: make(chan struct{}, 1),
	}
	if err := c.open(ctx); err != nil {
		_ = c.close(ctx) // The first error is the cause.
		return nil, wrap(operation, err)
	}
	return c, nil
}

func (c *Comm) open(ctx context.Context) error {
	entered := c.dev.Enter()
	if entered == nil {
		defer c.dev.Exit()
	}
	id, err := c.agreeOnID(ctx, entered)
	if err != nil {
		return err
	}
	if c.unhookJob, err = c.group.OnFailure(c.end); err != nil {
		return err
	}
	err = c.withLock(ctx, func() (err error) {
		c.handle, err = c.lib.Init(id, c.info.Rank, c.info.Size)
		c.publicHandle = uintptr(c.handle)
		return c.awaitCall(ctx, err)
	})
	if err != nil {
		return c.group.Fail(err) // The others are waiting inside NCCL.
	}
	if err := c.group.Barrier(ctx, "NCCL started"); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.workers.Go(c.watch)
	c.unhookDev = c.dev.OnClose(c.closeWithDevice)
	return nil
}

// agreeOnID does all that can fail before ranks depend on each other inside NCCL.
func (c *Comm) agreeOnID(ctx context.Context, err error) (id libnccl.UniqueID, _ error) {
	infos, err := ranks.Gather(ctx, c.group, "NCCL devices", rankInfo{
		GPU: c.dev.Info().UUID, Process: c.group.Process(c.info.Rank), HostID: os.Getenv(hostVariable),
		Started: c.lib.Started(), Version: c.info.Version, Checked: c.checked, ComputeMajor: c.dev.Info().ComputeMajor,
		Bus: busOf(c.dev.Info()), ReachesPeerBuffers: c.lib.ReachesPeerBuffers,
	}, err)
	if err != nil {
		return id, err
	}
	c.float8 = !slices.ContainsFunc(infos, func(c rankInfo) bool { return c.ComputeMajor < 9 })
	need, shared, err := needHostIDs(infos)
	if err := cmp.Or(compareRanks(infos), err, checkGoroutineRanks(infos)); err != nil {
		return id, err
	}
	if c.info.SharedGPU = shared; len(need) > 0 {
		c.dev.Logger().Info("ranks share a GPU, so NCCL will use sockets between them")
		err = setSharedGPUEnv(need[c.info.Rank], c.group.OneNode())
	}
	if err == nil && c.info.Rank == 0 {
		err = c.dev.Driver().Do(func() (err error) {
			id, err = c.lib.NewUniqueID()
			return err
		})
	}
	text, err := c.group.Broadcast(ctx, "NCCL ID", 0, id.Bytes[:], err)
	copy(id.Bytes[:], text)
	return id, err
}

func compareRanks(infos []rankInfo) error {
	for rank, c := range infos {
		switch first := infos[0]; {
		case c.Version != first.Version:
			return fmt.Errorf("%w: rank 0 has NCCL %s, but rank %d has %s", group.ErrMismatch, first.Version, rank, c.Version)
		case c.Checked != first.Checked:
			return fmt.Errorf("%w: only one of ranks 0 and %d gave WithChecks", group.ErrMismatch, rank)
		}
	}
	return nil
}

// checkGoroutineRanks refuses ranks of one process whose kernels would touch pages that are not mapped for them.
func checkGoroutineRanks(infos []rankInfo) error {
	first := map[string]int{}
	for rank, c := range infos {
		if other, seen := first[c.Process]; seen && c.ReachesPeerBuffers {
			return fmt.Errorf("%w: ranks %d and %d are in one process, where NCCL %s writes into the other GPU's buffers; unset $%s, or use NCCL 2.23 or newer",
				errors.ErrUnsupported, other, rank, c.Version, libnccl.DirectDisableVariable)
		}
		first[c.Process] = rank
	}
	return nil
}

// Info is the zero value for a nil communicator.
func (c *Comm) Info() Info {
	if c == nil {
		return Info{}
	}
	return c.info
}

// Err is nil until the communicator is closed or aborted.
func (c *Comm) Err() error { return wrap("communicator", c.check()) }

func (c *Comm) check() error {
	if c == nil || c.lib == nil {
		return errNoComm
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return cmp.Or(c.err, c.group.Err())
}

// Close waits for the communicator's work, ends its registrations and frees it. If ctx ends first, it aborts. It
// reports no failure from before the call, and closing again does nothing. Closing the device closes it too.
//
// While a graph that holds its work is open, it returns gpumem.ErrBusy and changes nothing. NCCL also waits for another
// library's graph to be destroyed, so do that first.
func (c *Comm) Close(ctx context.Context) error {
	if c == nil || c.lib == nil {
		return nil
	}
	if err := callargs.CheckContext(ctx); err != nil {
		return wrap("close", err)
	}
	if err := c.refuseIfGraphsOpen(); err != nil {
		return wrap("close", err)
	}
	return wrap("close", c.close(ctx))
}

func (c *Comm) close(ctx context.Context) (err error) {
	c.closing.Do(func() {
		_ = c.dev.Releases().Retry() // NCCL would wait for a graph whose release has failed. The device's Close reports a lasting failure.
		if c.check() == nil {
			if err = c.withLock(ctx, func() error { return c.destroy(ctx) }); err != nil {
				err = c.group.Fail(err)
			}
		}
		c.end(cmp.Or(c.group.Err(), errClosed))
		c.workers.Wait()
		if !c.awaitFreed(min(closePatience, c.group.Timeout())) {
			err = errors.Join(err, errStillCaptured)
		}
		c.mu.Lock()
		unhooks := []func(){c.unhookJob, c.unhookDev}
		c.mu.Unlock()
		for _, unhook := range unhooks {
			if unhook != nil {
				unhook()
			}
		}
		err = cmp.Or(err, c.group.Close())
	})
	return err
}

// destroy waits for queued work and frees the NCCL communicator. The caller holds c.sem.
func (c *Comm) destroy(ctx context.Context) error {
	if c.handle == 0 {
		return nil
	}
	if err := c.drain(ctx); err != nil {
		return err
	}
	for len(c.registrations) > 0 {
		if err := c.deregister(c.registrations[0]); err != nil {
			return err
		}
	}
	if err := c.awaitCall(ctx, c.lib.Finalize(c.handle)); err != nil {
		return err
	}
	handle := c.handle
	c.handle = 0
	c.end(errClosed)
	return c.lib.Destroy(handle)
}
