//go:build !linux

package host

import "errors"

const hasVirtualMemory = false

type pageFile struct{}

func openPageFile() (*pageFile, error)       { return nil, errors.ErrUnsupported }
func (*pageFile) extend(int) (int, error)    { return 0, errors.ErrUnsupported }
func (*pageFile) punch(int, int) error       { return errors.ErrUnsupported }
func (*pageFile) mapAt(uintptr, *page) error { return errors.ErrUnsupported }
func (*pageFile) close() error               { return errors.ErrUnsupported }
func reserveAddresses(int) (uintptr, error)  { return 0, errors.ErrUnsupported }
func unreserveAddresses(uintptr, int) error  { return errors.ErrUnsupported }
func clearAddresses(uintptr, int) error      { return errors.ErrUnsupported }
func allowAccess(uintptr, int, bool) error   { return errors.ErrUnsupported }
func mappingLimit() int                      { return 0 }
