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
	"slices"
	"strings"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/backends"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/multicast"
)

// job is a group and this rank's device.
type job struct {
	*group.Group
	dev *device
	// hostStream takes all the work on the host device, whose callers have no streams. It is nil on a GPU.
	hostStream  *gpumem.Stream
	deviceFault bool
}

var jobs = handles[job]{noun: "group"}

//export gpumem_go_group_join
func gpumem_go_group_join(given *C.const_group_config, out *C.gpumem_group) C.gpumem_status {
	return call(func() error {
		config, err := readConfig(given)
		if err = cmp.Or(err, required("group", out), checkFlags(config.flags, C.GPUMEM_GROUP_NO_DEVICE_FAULT)); err != nil {
			return err
		}
		j, err := join(&config)
		if err == nil {
			*out = jobs.add(j)
		}
		return err
	})
}

func join(config *C.const_group_config) (*job, error) {
	cfg := ranks.Config{
		Timeout:          time.Duration(config.timeout_ms) * time.Millisecond,
		HeartbeatTimeout: time.Duration(config.heartbeat_timeout_ms) * time.Millisecond,
	}
	if err := cfg.FromEnvironment(func(name string) string { return C.GoString(getenv(name)) }, ""); err != nil {
		return nil, fmt.Errorf("join the ranks: %w", err)
	}
	g, err := ranks.Join(context.Background(), cfg)
	if err != nil {
		return nil, fmt.Errorf("join the ranks: %w", err)
	}
	j := &job{Group: (*group.Group)(g)}
	if err := j.Agree(context.Background(), "open the device", j.openDevice(C.GoString(config.device))); err != nil {
		return nil, errors.Join(err, j.hostStream.Close(), j.Close())
	}
	if j.deviceFault = j.hostStream == nil && config.flags&C.GPUMEM_GROUP_NO_DEVICE_FAULT == 0; j.deviceFault {
		go j.explainFault()
	}
	return j, nil
}

// openDevice chooses as Group.OpenDevice does, but shares the device with the library's other users.
func (j *job) openDevice(name string) (err error) {
	if name == "cuda" || name == "" && strings.TrimSpace(C.GoString(getenv("GPUMEM_DEVICE"))) == "" {
		all, err := backends.List()
		if err != nil {
			return err
		}
		if gpus := slices.DeleteFunc(slices.Clone(all), func(d driver.Info) bool { return !d.CUDA }); len(gpus) > 0 {
			name = gpus[j.LocalRank()%len(gpus)].Name()
		}
	}
	if j.dev, err = openDevice(name); err == nil && !j.dev.Core().Info().CUDA {
		j.hostStream, err = j.dev.public.NewStream()
	}
	return err
}

// explainFault prints what the CUDA error that the caller will see cannot say.
func (j *job) explainFault() {
	<-j.Done()
	if err := j.Err(); errors.Is(err, group.ErrFailed) && len(j.memories()) > 0 {
		fmt.Fprintf(os.Stderr, "%v; on %v, collectives now end in a CUDA error\n", err, j.Group)
	}
}

func (j *job) options() []multicast.Option {
	if j.deviceFault {
		return []multicast.Option{multicast.WithDeviceFault()}
	}
	return nil
}

//export gpumem_go_group_describe
func gpumem_go_group_describe(handle C.gpumem_group, out *C.gpumem_group_info) C.gpumem_status {
	return jobs.with(handle, func(j *job) error {
		return writeSized("info", out, C.gpumem_group_info{
			rank: C.int32_t(j.Rank()), size: C.int32_t(j.Size()), local_rank: C.int32_t(j.LocalRank()), device: devices.of(j.dev),
		})
	})
}

//export gpumem_go_group_barrier
func gpumem_go_group_barrier(handle C.gpumem_group) C.gpumem_status {
	return jobs.with(handle, func(j *job) error { return j.Barrier(context.Background()) })
}

//export gpumem_go_group_check
func gpumem_go_group_check(handle C.gpumem_group) C.gpumem_status {
	return jobs.with(handle, func(j *job) error {
		j.dev.Core().Fences().Probe() // The engine's own waits have not looked at what kernels and other ranks have posted.
		return j.Err()
	})
}

//export gpumem_go_group_fail
func gpumem_go_group_fail(handle C.gpumem_group, reason *C.const_char) C.gpumem_status {
	return call(func() error {
		j, err := jobs.get(handle)
		if closing, found := closingJobs.Load(handle); found {
			j = closing.(*job)
		} else if err != nil {
			return err
		}
		j.Fail(errors.New(cmp.Or(textOf(reason), "it gave up")))
		return nil
	})
}
