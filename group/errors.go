package group

import (
	"cmp"
	"context"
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
// failed, it is the lowest such rank of the group that ran the step. For an error of [Run] it is otherwise the
// rank that returned it.
func FailedRank(err error) (rank int, ok bool) {
	if failure, ok := errors.AsType[*ranks.FailureError](err); ok {
		return failure.Rank, true
	}
	if step, ok := errors.AsType[*ranks.StepError](err); ok {
		return step.Rank, true
	}
	return 0, false
}

// withRank adds the rank to err, unless err names one already.
func withRank(rank int, err error) error {
	if _, named := FailedRank(err); named {
		return err
	}
	return wrap("run ranks", &ranks.StepError{Rank: rank, Err: err})
}

// rootCause is the first error that is not a result of another rank's. That may not be the first of all: a rank's
// deferred calls can fail the job, and so let the others return, before it has returned its own error.
func rootCause(errs []error) error {
	for _, err := range errs {
		if !errors.Is(err, ErrFailed) && !errors.Is(err, context.Canceled) {
			return err
		}
	}
	return cmp.Or(errs...)
}

func wrap(operation string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("gpumem: %s: %w", operation, err)
}
