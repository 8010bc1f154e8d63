package group

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/ranks"
)

// Errors to test for with errors.Is. A closed group gives gpumem.ErrClosed.
var (
	// ErrFailed means that the job cannot go on. Only Close is left to do.
	ErrFailed = ranks.ErrFailed
	// ErrMismatch means that ranks made different calls, or gave different arguments where they must give the same.
	ErrMismatch = ranks.ErrMismatch
)

// FailedRank is the rank that an error comes from. For [ErrFailed] it counts in the whole job. For a step that
// failed, it is the lowest such rank of the group that ran the step.
func FailedRank(err error) (rank int, ok bool) {
	if failure, ok := errors.AsType[*ranks.FailureError](err); ok {
		return failure.Rank, true
	}
	if step, ok := errors.AsType[*ranks.StepError](err); ok {
		return step.Rank, true
	}
	return 0, false
}

func wrap(operation string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("gpumem: %s: %w", operation, err)
}
