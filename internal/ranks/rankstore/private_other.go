//go:build !unix

package rankstore

import "io/fs"

// isPrivate relies on Windows giving each user a temporary folder.
func isPrivate(fs.FileInfo) bool { return true }
