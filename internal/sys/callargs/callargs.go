// Package callargs handles the arguments that calls of every public package take: contexts and functional options.
package callargs

import (
	"context"
	"errors"
)

// CheckContext refuses a nil context.
func CheckContext(ctx context.Context) error {
	if ctx == nil {
		return errors.New("the context is nil; pass context.Background() to wait with no limit")
	}
	return nil
}

// Apply runs opts in order on the defaults, and returns the result. A nil option does nothing.
func Apply[Settings any, Option ~func(*Settings)](defaults Settings, opts []Option) Settings {
	if len(opts) == 0 {
		return defaults
	}
	settings := defaults // This copy escapes to the heap, which a call with no options is spared.
	for _, opt := range opts {
		if opt != nil {
			opt(&settings)
		}
	}
	return settings
}
