// Package libnccl is NCCL's C interface. It knows the ABI and nothing of the order of calls.
//
// Every call but Load needs the device's context current on a locked thread.
package libnccl

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// Version is a release of NCCL, such as 22803.
type Version int32

// The releases that brought what is used here.
const (
	Oldest       Version = 21900 // ncclMemAlloc and ncclCommRegister
	sinceStaging Version = 22300 // ranks of one process reach each other's buffers only if those are registered
	SinceFloat8  Version = 22400
	SinceWindows Version = 22700
	sinceOwnJobs Version = 22800 // at the latest: a background job no longer lives in its caller's thread
)

func (v Version) String() string {
	if v < 10000 { // up to 2.8
		return fmt.Sprintf("%d.%d.%d", v/1000, v/100%10, v%100)
	}
	return fmt.Sprintf("%d.%d.%d", v/10000, v/100%100, v%100)
}

// function is one of the library's, or has the address 0.
type function struct {
	name string
	addr uintptr
}

// Library is a loaded NCCL.
type Library struct {
	Path    string
	Version Version
	// ReachesPeerBuffers means that ranks of one process would use each other's buffers directly, which faults on
	// pages that are mapped for their own GPU alone.
	ReachesPeerBuffers bool
	// RegistersInGraphs means that NCCL would register the buffers of every call that a graph captures.
	RegistersInGraphs bool

	started  atomic.Bool
	captured atomic.Bool
	regions  sync.Map // the size of each live MemAlloc, by address

	getUniqueID, initRankConfig, initRankScalable, finalize, destroy, abort function
	asyncError, count, errorString, lastError, groupStart, groupEnd         function
	allReduce, allGather, reduceScatter, broadcast, send, recv              function
	memAlloc, memFree, register, deregister                                 function
	windowRegister, windowDeregister                                        function
}

var (
	loading sync.Mutex
	loaded  = map[uintptr]*Library{} // by the address of a function, since a library has many paths
)

// Load opens a library by path or by name. If it is missing or will not do, the error wraps errors.ErrUnsupported.
func Load(path string) (*Library, error) {
	if os.Getenv("NCCL_COMM_BLOCKING") == "1" { // It overrides a communicator's config.
		return nil, fmt.Errorf("%w: $NCCL_COMM_BLOCKING is 1, so no context or failure could end a call; unset it", errors.ErrUnsupported)
	}
	lib, err := ffi.Load(path)
	if errors.Is(err, ffi.ErrNotFound) {
		return nil, unsupported("%s was not found", path)
	} else if err != nil {
		return nil, unsupported("%v", err)
	}
	getVersion := lib.Symbol("ncclGetVersion")
	if getVersion == 0 {
		return nil, unsupported("%s is not NCCL: it has no ncclGetVersion", path)
	}
	loading.Lock()
	defer loading.Unlock()
	if l := loaded[getVersion]; l != nil {
		return l, nil
	}
	f := ffi.NewFrame()
	defer f.Release()
	version := ffi.New[Version](f)
	f.Call(getVersion, ffi.Addr(f, version))
	if *version < Oldest {
		return nil, unsupported("%s is NCCL %v, which is too old", path, *version)
	}
	l := &Library{Path: path, Version: *version}
	if err := l.bind(lib); err != nil {
		return nil, err
	}
	if err := errors.Join(l.disableDirectAccess(), l.disableGraphRegistration()); err != nil {
		return nil, err
	}
	loaded[getVersion] = l
	return l, nil
}

// DirectDisableVariable keeps ranks of one process out of each other's buffers. It does nothing between processes.
const DirectDisableVariable = "NCCL_P2P_DIRECT_DISABLE"

// disableDirectAccess runs at loading, since NCCL reads the variable once, and later its threads read the environment.
func (l *Library) disableDirectAccess() error {
	if l.Version >= sinceStaging {
		return nil
	}
	if value := os.Getenv(DirectDisableVariable); value != "" {
		l.ReachesPeerBuffers = value != "1"
		return nil
	}
	return os.Setenv(DirectDisableVariable, "1")
}

// GraphRegisterVariable has NCCL register the buffers of captured calls, as it does by default.
const GraphRegisterVariable = "NCCL_GRAPH_REGISTER"

// disableGraphRegistration runs at loading too. NCCL would export whatever lies under a buffer's start, and its peers
// would keep that mapping after a pool had put other pages there.
func (l *Library) disableGraphRegistration() error {
	if value := os.Getenv(GraphRegisterVariable); value != "" {
		l.RegistersInGraphs = value != "0"
		return nil
	}
	return os.Setenv(GraphRegisterVariable, "0")
}

func (l *Library) bind(lib ffi.Library) error {
	for name, fn := range l.required() {
		if *fn = (function{name, lib.Symbol(name)}); fn.addr == 0 {
			return unsupported("%s lacks %s", l.Path, name)
		}
	}
	for name, fn := range l.optional() {
		*fn = function{name, lib.Symbol(name)}
	}
	return nil
}

func (l *Library) required() map[string]*function {
	return map[string]*function{
		"ncclGetUniqueId": &l.getUniqueID, "ncclCommInitRankConfig": &l.initRankConfig,
		"ncclCommFinalize": &l.finalize, "ncclCommDestroy": &l.destroy, "ncclCommAbort": &l.abort,
		"ncclCommGetAsyncError": &l.asyncError, "ncclGetErrorString": &l.errorString, "ncclGetLastError": &l.lastError,
		"ncclGroupStart": &l.groupStart, "ncclGroupEnd": &l.groupEnd, "ncclCommCount": &l.count,
		"ncclAllReduce": &l.allReduce, "ncclAllGather": &l.allGather, "ncclReduceScatter": &l.reduceScatter,
		"ncclBroadcast": &l.broadcast, "ncclSend": &l.send, "ncclRecv": &l.recv,
		"ncclMemAlloc": &l.memAlloc, "ncclMemFree": &l.memFree,
		"ncclCommRegister": &l.register, "ncclCommDeregister": &l.deregister,
	}
}

func (l *Library) optional() map[string]*function {
	return map[string]*function{
		"ncclCommInitRankScalable": &l.initRankScalable,
		"ncclCommWindowRegister":   &l.windowRegister, "ncclCommWindowDeregister": &l.windowDeregister,
	}
}

// HasWindows reports whether RegisterWindow may be called.
func (l *Library) HasWindows() bool {
	return l.Version >= SinceWindows && l.windowRegister.addr != 0 && l.windowDeregister.addr != 0
}

// Started reports whether a call from here may have made NCCL read the environment, which it does once.
func (l *Library) Started() bool { return l.started.Load() }

// NoteCapture says that a graph is about to capture a call.
func (l *Library) NoteCapture() { l.captured.Store(true) }

// Captured reports whether an Abort may have to wait for a graph. That goes for any communicator, since the last of a
// process's ranks to end frees them all.
func (l *Library) Captured() bool { return l.captured.Load() }

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%w: %s; install NCCL %v or newer, and if it is not on the loader's path, set $GPUMEM_NCCL to its libnccl.so.2 "+
		"(PyTorch's CUDA wheels put one in site-packages/nvidia/nccl/lib)",
		errors.ErrUnsupported, fmt.Sprintf(format, args...), Oldest)
}
