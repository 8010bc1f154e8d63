package modelsource

import (
	"fmt"
	"strings"

	"github.com/gpumem/gpumem/httpfs"
)

// ParseHeaders reads lines of "Name: value", and skips those that are empty or start with #. Its errors quote nothing,
// since any line may hold a secret.
func ParseHeaders(text string) (opts []httpfs.Option, err error) {
	lines := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)
	for i, line := range strings.Split(lines, "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
			continue
		}
		name, value, found := strings.Cut(line, ":")
		if !found {
			return nil, fmt.Errorf(`line %d of the headers has no colon; write "Name: value", such as "Authorization: Bearer TOKEN"`, i+1)
		}
		opts = append(opts, httpfs.WithHeader(strings.TrimSpace(name), value))
	}
	return opts, nil
}
