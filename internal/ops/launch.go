package ops

import (
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

var errNoKernel = errors.New("the kernel is nil; get one from Module.Kernel")

// CUDA's limits on each extent, the same on every GPU that we support.
var (
	maxGrid  = [3]int{math.MaxInt32, math.MaxUint16, math.MaxUint16}
	maxBlock = [3]int{1024, 1024, 64}
)

// Kernel is a function of a Module.
type Kernel struct {
	_ [0]func() // The root's type must not promise to be comparable.

	module *Module
	name   string
	info   driver.FunctionInfo

	mu     sync.Mutex
	shared int // the most dynamic shared memory that the driver has been asked to allow
}

// Name is empty for a nil kernel.
func (k *Kernel) Name() string {
	if k == nil {
		return ""
	}
	return k.name
}

// Arguments collects the arguments of one launch.
type Arguments struct {
	launch driver.Launch
	stream *core.Stream
	refs   []core.Ref
}

var argumentLists = sync.Pool{New: func() any { return new(Arguments) }}

// AddBuffer appends b's address, and keeps a ref on b until the launch is queued.
func (a *Arguments) AddBuffer(b core.Buffer) error {
	ref, err := b.AcquireArgument(a.stream)
	if err != nil {
		return err
	}
	a.refs = append(a.refs, ref)
	if ref.Kind == driver.Host {
		return errors.New("a kernel cannot reach Host memory; use a GPU, Pinned or Managed buffer")
	}
	a.launch.Args.AddWord(uint64(ref.Addr))
	return nil
}

// AddValue appends size zeroed bytes, for the caller to fill at once.
func (a *Arguments) AddValue(size int) []byte { return a.launch.Args.Add(size) }

func (a *Arguments) recycle() {
	for _, ref := range a.refs {
		ref.Release()
	}
	clear(a.refs)
	a.stream, a.refs = nil, a.refs[:0]
	a.launch.Args.Reset()
	argumentLists.Put(a)
}

// Launch queues k with the arguments that add supplies.
func Launch(s *core.Stream, k *Kernel, shape driver.Shape, add func(*Arguments) error) error {
	if err := k.checkLaunch(s, shape); err != nil {
		return err
	}
	if err := k.module.enter(s); err != nil {
		return err
	}
	defer k.module.exit()
	graph, err := s.BeginCall()
	if err != nil {
		return err
	}
	defer s.EndCall()
	if graph != nil {
		graph.KeepResident(k.module)
	}
	a := argumentLists.Get().(*Arguments)
	defer a.recycle()
	a.stream, a.launch.Function, a.launch.Shape = s, k.info.Function, shape
	if err := add(a); err != nil {
		return err
	}
	if err := k.checkArgs(&a.launch.Args); err != nil {
		return err
	}
	if err := k.allowShared(shape.Shared); err != nil {
		return err
	}
	defer s.NoteKernel()
	return launch(s, &a.launch)
}

func (k *Kernel) checkLaunch(s *core.Stream, shape driver.Shape) error {
	if err := s.Check(); err != nil {
		return err
	}
	switch {
	case k == nil || k.module == nil:
		return errNoKernel
	case k.module.dev != s.Device():
		return core.OtherDeviceError("kernel", k.module.dev, s.Device())
	case shape.Shared < 0 || shape.Shared > math.MaxInt32:
		return fmt.Errorf("the config's SharedMemory is %d bytes, which is out of range", shape.Shared)
	}
	for i, axis := range "XYZ" {
		if n := shape.Grid[i]; n < 1 || n > maxGrid[i] {
			return fmt.Errorf("the config's Grid.%c is %d; it must be from 1 to %d", axis, n, maxGrid[i])
		}
		if n := shape.Block[i]; n < 1 || n > maxBlock[i] {
			return fmt.Errorf("the config's Block.%c is %d; it must be from 1 to %d", axis, n, maxBlock[i])
		}
	}
	if threads := shape.Block[0] * shape.Block[1] * shape.Block[2]; threads > k.info.MaxThreads {
		return fmt.Errorf("the block has %d threads, and this kernel allows %d", threads, k.info.MaxThreads)
	}
	return nil
}

func (k *Kernel) checkArgs(args *driver.Args) error {
	if args.Len() > driver.MaxArgs || args.Size() > driver.MaxArgBytes {
		return fmt.Errorf("%s of %d bytes are over the limit of %d arguments and %d bytes; pass them in a buffer",
			display.Count(args.Len(), "argument"), args.Size(), driver.MaxArgs, driver.MaxArgBytes)
	}
	if !k.info.ParamsKnown {
		return nil
	}
	if args.Len() != len(k.info.Params) {
		return fmt.Errorf("the kernel takes %s, not %d", display.Count(len(k.info.Params), "argument"), args.Len())
	}
	for i, size := range k.info.Params {
		if got := len(args.At(i)); got != size {
			return fmt.Errorf("argument %d has %s, and the kernel takes %d there", i, display.Count(got, "byte"), size)
		}
	}
	return nil
}

// allowShared opts in to more shared memory than the 48 KiB that a kernel gets unasked.
func (k *Kernel) allowShared(size int) error {
	if size == 0 {
		return nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if size <= k.shared {
		return nil
	}
	if err := k.module.dev.Driver().Optional().AllowShared(k.info.Function, size); err != nil {
		return fmt.Errorf("the GPU refused %s of shared memory for each block: %w", bytesize.Format(size), err)
	}
	k.shared = size
	return nil
}
