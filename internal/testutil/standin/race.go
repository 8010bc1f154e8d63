package standin

import (
	"runtime/debug"
	"slices"
)

// Race reports whether the race detector is on. It makes sync.Pool drop items, so pooled calls then allocate.
func Race() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
