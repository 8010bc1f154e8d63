package display

import (
	"os"
	"strings"
)

// WithoutSecrets leaves out of a path what would be the password and the query if it were a mistyped URL. As much of
// the path as exists is no URL, and stays as it is.
func WithoutSecrets(path string) string {
	if !strings.ContainsAny(path, "?@") || exists(path) {
		return path
	}
	known := 0
	for i := range len(path) {
		if os.IsPathSeparator(path[i]) {
			if !exists(path[:i+1]) {
				break
			}
			known = i + 1
		}
	}
	rest, query, hasQuery := strings.Cut(path[known:], "?")
	if strings.Contains(query, "@") { // The question mark may be in a password, or the at sign in a query.
		return path[:known] + "…"
	}
	if at := strings.LastIndex(rest, "@"); at > 0 {
		rest = "…" + rest[at:]
	}
	if hasQuery {
		rest += "?…"
	}
	return path[:known] + rest
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
