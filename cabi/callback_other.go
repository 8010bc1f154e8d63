//go:build !linux

package cabi

import (
	"errors"
	"fmt"
	"runtime"
)

func sharedFunctions() (Functions, error) {
	return Functions{}, fmt.Errorf("C functions need Linux, and this is %s: %w", runtime.GOOS, errors.ErrUnsupported)
}
