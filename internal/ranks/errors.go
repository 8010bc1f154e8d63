package ranks

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Package group documents these.
var (
	ErrFailed   = errors.New("the group has failed")
	ErrMismatch = errors.New("the ranks disagree")
)

var (
	errNoGroup = errors.New("the group is nil; get one from group.Join, or from a Split that includes this rank")
	errClosed  = fmt.Errorf("the group is %w", core.ErrClosed)
	errDied    = errors.New("its process ended without closing the group")
	errLeft    = errors.New("it closed the group while others still had a call to make")
)

func errNoSuchRank(rank, size int) error {
	return fmt.Errorf("there is no rank %d in a group of %d; ranks count from 0", rank, size)
}

// FailureError is why a job cannot go on. Rank counts in the whole job.
type FailureError struct {
	Rank int
	Err  error
}

func (e *FailureError) Error() string {
	return fmt.Sprintf("%v: rank %d: %v", ErrFailed, e.Rank, e.Err)
}

func (e *FailureError) Unwrap() []error { return []error{ErrFailed, e.Err} }

// StepError is a step that failed on some ranks. The group goes on working.
type StepError struct {
	// Rank is the lowest that failed, and Err its error.
	Rank int
	Err  error

	others []int
	own    error // if this rank is among the others
}

func (e *StepError) Error() string {
	text := fmt.Sprintf("failed on rank %d: %v", e.Rank, e.Err)
	if len(e.others) > 0 {
		text += "; also on " + nameRanks(e.others)
	}
	if e.own != nil && e.own.Error() != e.Err.Error() {
		text += fmt.Sprintf(" (here: %v)", e.own)
	}
	return text
}

func (e *StepError) Unwrap() error { return e.Err }

func nameRanks(ranks []int) string {
	const most = 8
	if len(ranks) == 1 {
		return fmt.Sprintf("rank %d", ranks[0])
	}
	var names []string
	for _, rank := range ranks[:min(len(ranks), most)] {
		names = append(names, strconv.Itoa(rank))
	}
	if len(ranks) > most {
		names = append(names, fmt.Sprintf("and %d more", len(ranks)-most))
	}
	return "ranks " + strings.Join(names, ", ")
}

// portableErrors are the errors that errors.Is still finds on other ranks, so that all take the same fallback.
var portableErrors = []error{
	errors.ErrUnsupported, driver.ErrOutOfMemory, driver.ErrDeviceLost, ErrMismatch, context.DeadlineExceeded, context.Canceled,
	timeline.ErrCapturing,
}

// remoteError is one rank's error as the others get it.
type remoteError struct {
	Rank  int
	Text  string
	Kinds uint // a bit for each of portable
}

func newRemoteError(rank int, err error) *remoteError {
	if err == nil {
		return nil
	}
	const longest = 4096
	text := err.Error()
	r := &remoteError{Rank: rank, Text: text[:min(len(text), longest)]}
	for i, kind := range portableErrors {
		if errors.Is(err, kind) {
			r.Kinds |= 1 << i
		}
	}
	return r
}

func (r *remoteError) Error() string { return r.Text }

func (r *remoteError) Unwrap() (kinds []error) {
	for i, kind := range portableErrors {
		if r.Kinds&(1<<i) != 0 {
			kinds = append(kinds, kind)
		}
	}
	return kinds
}

// encode is for this package's messages, which hold nothing that JSON refuses.
func encode(message any) []byte {
	data, _ := json.Marshal(message)
	return data
}

func decode(data []byte, message any) error {
	if err := json.Unmarshal(data, message); err != nil {
		return fmt.Errorf("a message from another rank is damaged: %w", err)
	}
	return nil
}
