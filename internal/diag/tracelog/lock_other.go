//go:build !linux && !darwin

package tracelog

import "os"

func lockedByAnother(*os.File) bool { return false }
