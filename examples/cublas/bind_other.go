//go:build !linux

package main

import "errors"

func bind(string, map[string]any) error { return errors.ErrUnsupported }
