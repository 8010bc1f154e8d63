package driver

import "os"

// The features of sharing.
const (
	// FeatureSharing is pages that travel to other processes as descriptors.
	FeatureSharing Feature = "sharing"
	// FeatureLegacyIPC is CUDA's older way to share what Alloc returns.
	FeatureLegacyIPC Feature = "legacy-ipc"
)

// IPCHandle is a CUipcMemHandle.
type IPCHandle [64]byte

// Sharing hands GPU memory to other processes. Its pages are mapped and released as those of VirtualMemory are.
type Sharing interface {
	// CreateSharedPage is CreatePage for a page that can be exported. See Traits.ZeroedPages.
	CreateSharedPage(size int) (Page, error)
	// ExportPage returns a new close-on-exec descriptor, which keeps the memory alive until it is closed. Only the
	// host device can make one that refuses writing.
	ExportPage(p Page, writable bool) (*os.File, error)
	// ImportPage takes the page's whole size. It does not keep f.
	ImportPage(f *os.File, size int) (Page, error)
	// GrantRead is Grant for reading alone. Work that writes there is refused, or loses the device.
	GrantRead(addr uintptr, size int) error
}

// LegacyIPC shares whole allocations by CUDA's IPC handles.
type LegacyIPC interface {
	// ExportIPC names the allocation of GPU memory that holds addr, and says how far into it addr lies.
	ExportIPC(addr uintptr) (h IPCHandle, offset int, err error)
	// OpenIPC maps another process's allocation. Each success needs a CloseIPC, and may give the same base.
	OpenIPC(h IPCHandle) (base uintptr, size int, err error)
	// CloseIPC takes a base whose work has finished. It may wait for unrelated work.
	CloseIPC(base uintptr) error
}

// Signals lets streams store and wait for 32-bit words, by which streams of different processes take turns.
type Signals interface {
	// RegisterWords lets streams reach whole pages of host memory that the caller has mapped, as package shm does.
	// The CPU may go on using them: its store releases a waiting stream too.
	RegisterWords(addr uintptr, size int) (Words, error)
	// UnregisterWords takes words whose operations have finished. It may wait for unrelated work.
	UnregisterWords(Words) error
	// QueueWords queues the operations in order, and does not keep ops. Up to MaxWordOps take one driver call; if
	// more fail, the first of them may have been queued.
	QueueWords(s Stream, w Words, ops []WordOp) error
}

// MaxWordOps is how many operations are queued all or nothing.
const MaxWordOps = 16

// Words is a run of words that streams can reach. GPU memory needs no registering: set Device and Size alone.
type Words struct {
	Host   uintptr // where the CPU reaches them
	Device uintptr // where streams do, if Refusal is nil
	Size   int
	// Refusal says why the GPU cannot reach the words. The CPU then stores and waits in the stream's stead, which is
	// slower and cannot be captured.
	Refusal error
}

// WordOp stores Value once the stream's earlier writes are visible or, with Wait, holds the stream back until
// int32(word - Value) >= 0.
type WordOp struct {
	Offset int // in bytes; a multiple of 4
	Value  uint32
	Wait   bool
}
