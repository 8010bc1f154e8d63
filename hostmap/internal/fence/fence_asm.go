//go:build amd64 || arm64

package fence

func full()
