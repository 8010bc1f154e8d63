//go:build !linux

package pagecache

import (
	"errors"
	"fmt"
	"os"
)

var errNeedsLinux = fmt.Errorf("%w: it needs Linux", errors.ErrUnsupported)

// Count is how many of the offsets in a file of size bytes are cached.
func Count(*os.File, int64, []int64) (int, error) { return 0, errNeedsLinux }

// Bypass makes the reads of f direct.
func Bypass(*os.File) error { return errNeedsLinux }

// Evict asks the system to drop a file from its cache.
func Evict(string) error { return errNeedsLinux }
