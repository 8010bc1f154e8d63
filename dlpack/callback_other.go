//go:build !linux

package dlpack

import (
	"errors"
	"fmt"
	"runtime"
)

func checkPlatform() error {
	return fmt.Errorf("calling a deleter needs Linux, and this is %s: %w", runtime.GOOS, errors.ErrUnsupported)
}

func sharedDeleter() uintptr { return 0 }

func callDeleter(_, _ uintptr) {}
