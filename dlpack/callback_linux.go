package dlpack

import (
	"sync"

	"github.com/ebitengine/purego"
)

// A process can make only some 2,000 callbacks, so all exports share one.
var sharedDeleter = sync.OnceValue(func() uintptr { return purego.NewCallback(exports.remove) })

func checkPlatform() error { return nil }

func callDeleter(deleter, self uintptr) {
	if deleter != 0 {
		purego.SyscallN(deleter, self)
	}
}
