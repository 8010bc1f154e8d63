package libnccl

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strings"
	"structs"
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// DataType is ncclDataType_t.
type DataType uintptr

// The element types.
const (
	Int8 DataType = iota
	Uint8
	Int32
	Uint32
	Int64
	Uint64
	Float16
	Float32
	Float64
	Bfloat16
	Float8e4m3
	Float8e5m2
)

// RedOp is ncclRedOp_t.
type RedOp uintptr

// The reductions.
const (
	Sum RedOp = iota
	Prod
	Max
	Min
	Avg
)

// WindowAlignment is what a window's offset in its allocation must be a multiple of.
const WindowAlignment = 4096

const (
	success    = 0
	inProgress = 7

	configMagic     = 0xcafebeef
	undefined       = math.MinInt32
	windowSymmetric = 1
)

// UniqueID is ncclUniqueId.
type UniqueID struct {
	_     structs.HostLayout
	Bytes [128]byte
}

// config is ncclConfig_t as of the oldest release. NCCL reads its size and version, and defaults the later fields.
type config struct {
	_                                          structs.HostLayout
	size                                       uintptr
	magic, version                             uint32
	blocking, cgaClusterSize, minCTAs, maxCTAs int32
	netName                                    uintptr
	splitShare, trafficClass                   int32 // the last was padding then
}

var nonBlocking = config{
	size: unsafe.Sizeof(config{}), magic: configMagic, version: uint32(Oldest), blocking: 0,
	cgaClusterSize: undefined, minCTAs: undefined, maxCTAs: undefined, splitShare: undefined, trafficClass: undefined,
}

// Comm is ncclComm_t. After a call that starts work on one, poll Busy until it is false.
type Comm uintptr

func (l *Library) call(fn function, args ...uintptr) error {
	f := ffi.NewFrame()
	defer f.Release()
	return l.check(fn.name, f.Call(fn.addr, args...))
}

// check takes "in progress" for success.
func (l *Library) check(what string, result uintptr) error {
	code := int32(result)
	if code == success || code == inProgress {
		return nil
	}
	text := fmt.Sprintf("%s: %s (NCCL error %d)", what, l.text(l.errorString, uintptr(code)), code)
	if last := l.text(l.lastError, 0); last != "" {
		text += fmt.Sprintf("; its last warning: %q", last)
		if strings.Contains(last, "invalid device ordinal") {
			text += "; " + driver.HiddenGPUAdvice
		}
	}
	return errors.New(text)
}

func (l *Library) text(fn function, arg uintptr) string {
	const longest = 1023
	f := ffi.NewFrame()
	defer f.Release()
	var text []byte
	for at := f.Call(fn.addr, arg); at != 0 && len(text) < longest && driver.Bytes(at, 1)[0] != 0; at++ {
		text = append(text, driver.Bytes(at, 1)[0])
	}
	return string(text)
}

// NewUniqueID starts the thread that a new communicator's ranks report to.
func (l *Library) NewUniqueID() (UniqueID, error) {
	l.started.Store(true)
	f := ffi.NewFrame()
	defer f.Release()
	id := ffi.New[UniqueID](f)
	err := l.call(l.getUniqueID, ffi.Addr(f, id))
	return *id, err
}

// Init starts to make a non-blocking communicator. One that comes with an error must still be aborted.
func (l *Library) Init(id UniqueID, rank, size int) (Comm, error) {
	return l.start(id, rank, size, nonBlocking)
}

// InitBlocking makes a communicator whose calls start no thread, and which nothing can end if they hang. It is for
// measuring against.
func (l *Library) InitBlocking(id UniqueID, rank, size int) (Comm, error) {
	blocking := nonBlocking
	blocking.blocking = 1
	return l.start(id, rank, size, blocking)
}

func (l *Library) start(id UniqueID, rank, size int, settings config) (Comm, error) {
	l.started.Store(true)
	f := ffi.NewFrame()
	defer f.Release()
	// NCCL copies the ID and the config, and sets the handle, before it returns.
	out, cfg := ffi.New[Comm](f), ffi.Addr(f, ffi.Put(f, settings))
	var err error
	if l.initRankScalable.addr != 0 {
		err = l.call(l.initRankScalable, ffi.Addr(f, out), uintptr(size), uintptr(rank), 1, ffi.Addr(f, ffi.Put(f, id)), cfg)
	} else {
		err = l.check(l.initRankConfig.name, initByValue(l.initRankConfig.addr, ffi.Addr(f, out), size, id, rank, cfg))
	}
	return *out, err
}

// Busy reports whether a call is still at work in the background, or how it or a transfer has failed. The thread
// that made the call must do nothing else in NCCL until Busy has told it no, or it has aborted the communicator.
func (l *Library) Busy(c Comm) (bool, error) {
	f := ffi.NewFrame()
	defer f.Release()
	state := ffi.New[int32](f)
	if err := l.call(l.asyncError, uintptr(c), ffi.Addr(f, state)); err != nil {
		return false, err
	}
	if *state == success && l.Version < sinceOwnJobs {
		// The job lives in this thread's variables until a call such as this one joins it. From another thread,
		// that call would wipe them under whichever communicator was using them by then.
		return false, l.call(l.count, uintptr(c), ffi.Addr(f, ffi.New[int32](f)))
	}
	return *state == inProgress, l.check("the communicator failed", uintptr(*state))
}

// Finalize starts to flush a communicator. It stays busy until the graphs that captured its calls are destroyed.
func (l *Library) Finalize(c Comm) error { return l.call(l.finalize, uintptr(c)) }

// Destroy frees a finalized communicator.
func (l *Library) Destroy(c Comm) error { return l.call(l.destroy, uintptr(c)) }

// Abort ends a communicator's kernels, waits until the graphs that captured its calls are destroyed, and frees it.
func (l *Library) Abort(c Comm) error { return l.call(l.abort, uintptr(c)) }

// Group has the calls that queue makes start together.
func (l *Library) Group(queue func() error) (err error) {
	if err := l.call(l.groupStart); err != nil {
		return err
	}
	// Even after a panic, or the thread would stay inside the group.
	defer func() { err = cmp.Or(err, l.call(l.groupEnd)) }()
	return queue()
}

// Kind is a collective or a transfer between two ranks.
type Kind uint8

// The kinds of transfer.
const (
	AllReduce Kind = iota
	AllGather
	ReduceScatter
	Broadcast
	Send
	Recv
)

// Transfer has the arguments of any Kind.
type Transfer struct {
	Kind     Kind
	Dst, Src uintptr
	Count    int // elements, for each rank
	Type     DataType
	Op       RedOp
	Peer     int // or the root
}

// Queue adds a transfer to the thread's group.
func (l *Library) Queue(c Comm, stream uintptr, t Transfer) error {
	count, elem, peer, comm := uintptr(t.Count), uintptr(t.Type), uintptr(t.Peer), uintptr(c)
	switch t.Kind {
	case AllReduce:
		return l.call(l.allReduce, t.Src, t.Dst, count, elem, uintptr(t.Op), comm, stream)
	case AllGather:
		return l.call(l.allGather, t.Src, t.Dst, count, elem, comm, stream)
	case ReduceScatter:
		return l.call(l.reduceScatter, t.Src, t.Dst, count, elem, uintptr(t.Op), comm, stream)
	case Broadcast:
		return l.call(l.broadcast, t.Src, t.Dst, count, elem, peer, comm, stream)
	case Send:
		return l.call(l.send, t.Src, count, elem, peer, comm, stream)
	default:
		return l.call(l.recv, t.Dst, count, elem, peer, comm, stream)
	}
}
