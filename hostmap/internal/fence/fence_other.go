//go:build !amd64 && !arm64

package fence

import "sync/atomic"

var word atomic.Uint32

// full has only ordinary memory to order, since no GPU is supported here.
func full() { word.Add(1) }
