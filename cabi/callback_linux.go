package cabi

import (
	"sync"

	"github.com/ebitengine/purego"
)

// A process can make only some 2,000 callbacks, so all allocators share these.
var sharedFunctions = sync.OnceValues(func() (Functions, error) {
	return Functions{
		Alloc: purego.NewCallback(cAlloc), Free: purego.NewCallback(cFree),
		RecordStream: purego.NewCallback(cRecordStream), LastError: purego.NewCallback(cLastError),
	}, nil
})
