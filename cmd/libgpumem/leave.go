//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/ranks"
)

// closingJobs has, by their handles, the jobs that wait in close. Those handles serve only to fail them.
var closingJobs sync.Map

//export gpumem_go_multicast_close
func gpumem_go_multicast_close(handle C.gpumem_multicast) C.gpumem_status {
	return memories.with(handle, func(m *memory) error {
		if err := m.job.finishWork(); err != nil {
			return err
		}
		return m.close()
	})
}

//export gpumem_go_group_close
func gpumem_go_group_close(handle C.gpumem_group) C.gpumem_status {
	return jobs.with(handle, (*job).close)
}

// gpumem_go_leave_groups runs as the process exits. After a success, the other ranks may still be using this one's memory.
//
//export gpumem_go_leave_groups
func gpumem_go_leave_groups(status C.int) {
	call(func() error {
		var all sync.WaitGroup
		for j := range jobs.all {
			if status != 0 {
				j.Fail(fmt.Errorf("it exited with status %d", status))
			}
			all.Go(func() {
				if j.Err() != nil {
					_ = j.Close() // It sends the cause of the failure, which the exit would cut off.
				} else if err := j.close(); err != nil {
					fmt.Fprintf(os.Stderr, "gpumem: %v could not close its group as it exited: %v\n", j.Group, err)
				}
			})
		}
		all.Wait()
		return nil
	})
}

// finishWork waits for the whole device, since the caller's kernels and graphs use the memory out of our sight. It fails only
// if a capture is in the way: other trouble fails the group, and closing goes on.
func (j *job) finishWork() error {
	timeout := (*ranks.Group)(j.Group).Timeout()
	// The work may be waiting for a rank that never comes, and only a failure releases it.
	timer := time.AfterFunc(timeout, func() { j.Fail(fmt.Errorf("it was closing, and its device was still busy after %v", timeout)) })
	defer timer.Stop()
	err := drain(j.dev.Device, "close")
	if err != nil && !errors.Is(err, gpumem.ErrBusy) {
		j.Fail(err)
		return nil
	}
	return err
}

// close ends everything at once. Whichever of them another rank goes on to close, it finds this rank there; and whichever it
// goes on to use, it gets a mismatch rather than wait for this rank.
func (j *job) close() error {
	open := j.memories()
	if len(open) > 0 {
		if err := j.finishWork(); err != nil {
			return err
		}
	}
	handle := jobs.of(j)
	closingJobs.Store(handle, j)
	defer closingJobs.Delete(handle)
	jobs.remove(j)
	errs := make([]error, len(open))
	var all sync.WaitGroup
	for i, m := range open {
		all.Go(func() { errs[i] = m.close() })
	}
	err := (*ranks.Group)(j.Group).Barrier(context.Background(), "Close")
	all.Wait()
	return cmp.Or(err, cmp.Or(errs...), j.hostStream.Close(), j.Close())
}

func (m *memory) close() error {
	memories.remove(m)
	if m.pool != nil {
		return m.pool.close()
	}
	return cmp.Or(m.blocks.Close(context.Background()), m.group.Close())
}
