//go:build !linux

package shm

import (
	"errors"
	"fmt"
	"os"
	"time"
)

//revive:disable:exported The Linux forms are documented.

var errNeedsLinux = fmt.Errorf("%w: sharing memory between processes needs Linux", errors.ErrUnsupported)

func Create(string, int) (*os.File, error) { return nil, errNeedsLinux }
func Check(*os.File, int) error            { return errNeedsLinux }
func Duplicate(*os.File) (*os.File, error) { return nil, errNeedsLinux }
func ReadOnly(*os.File) (*os.File, error)  { return nil, errNeedsLinux }
func Map(*os.File, int) (uintptr, error)   { return 0, errNeedsLinux }
func Unmap(uintptr, int) error             { return errNeedsLinux }

func (*Counter) wake()                       {}
func (*Counter) sleep(uint32, time.Duration) { time.Sleep(nap) }
