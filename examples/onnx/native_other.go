//go:build !linux

package main

import (
	"errors"
	"fmt"
)

func findFunction(string, string) (uintptr, error) {
	return 0, fmt.Errorf("%w: this example needs Linux", errors.ErrUnsupported)
}

func bind(any, uintptr) {}

func callback(any) uintptr { return 0 }
