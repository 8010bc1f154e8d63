// Package share hands device memory to other processes on the same machine, without copying.
//
// An owner allocates from a pool made with [gpumem.AllocatorConfig.Shareable], calls [Listen], and publishes tensors
// under names. A client calls [Attach] and takes them. A [Channel] lets streams of the two processes wait for each
// other. Either side may die at any time: the other keeps its memory, and its waiting streams report [ErrPeerGone].
//
// Tensors that belong together are a [Model]. [Server.PublishModel] replaces one in a single step, and clients choose one
// with [WithModel].
//
// A client can also be a Python program. The package in this module's python folder needs only the standard library:
//
//	with gpumem.attach("/run/model.sock") as shared:
//	    weights = torch.from_dlpack(shared["weights"])
//
// A server can also keep one budget for the processes on its GPU: see [WithBudget] and [Join].
//
// A client can read beyond its tensors, in the memory of the same allocator. Use one allocator and socket for each set
// of clients that may see the same data.
//
// It needs Linux, and works on the host device too. Any goroutine may call anything.
package share

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

// Errors to test for with [errors.Is].
var (
	// ErrNotFound means that nothing is published under a name.
	ErrNotFound = errors.New("not published")
	// ErrPeerGone means that the other process has died, closed its side or broken the protocol, or is not listening.
	ErrPeerGone = errors.New("the other side has gone")
)

var (
	errServerClosed  = fmt.Errorf("the server is %w", gpumem.ErrClosed)
	errClientClosed  = fmt.Errorf("the client is %w", gpumem.ErrClosed)
	errChannelClosed = fmt.Errorf("the channel is %w", gpumem.ErrClosed)
	errNoServer      = errors.New("the server is nil; get one from Listen")
	errNoClient      = errors.New("the client is nil; get one from Attach")
	errNoChannel     = errors.New("the channel is nil; get one from Server.Accept or Client.OpenChannel")
)

// Entry describes a published tensor.
type Entry struct {
	Name string
	// DType is not Valid if the owner is newer and has a type that this release lacks.
	DType    dtype.Type
	Shape    []int
	Size     int // in bytes
	Writable bool

	_ struct{}
}

// fail puts what was asked in front of what stood in the way.
func fail(cause error, format string, args ...any) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("share: %s: %w", fmt.Sprintf(format, args...), cause)
}
