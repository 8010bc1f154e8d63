//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/share"
)

// turn is a request for one. It waits on a goroutine of its own, so that a caller can stop to handle signals and keep its place.
type turn struct {
	dev      *device
	withdraw context.CancelFunc
	answered chan struct{} // closed once the rest is set

	inside context.Context
	end    func()
	err    error
}

var turns = handles[turn]{noun: "turn"}

//export gpumem_go_device_join_budget
func gpumem_go_device_join_budget(handle C.gpumem_device, socket *C.const_char, in *C.const_member_config) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		given, err := readConfig(in)
		config := share.MemberConfig{Name: C.GoString(given.name), Guarantee: sizeOf(given.guarantee), TurnSize: sizeOf(given.turn_size)}
		if err = errors.Join(err, required("socket", socket)); err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(time.Duration(given.timeout_ms)*time.Millisecond, maxWait))
		defer cancel()
		member, err := share.Join(ctx, d.public, textOf(socket), config)
		if err == nil {
			d.member.Store(member)
		}
		return err
	})
}

//export gpumem_go_turn_request
func gpumem_go_turn_request(handle C.gpumem_device, outer C.gpumem_turn, out *C.gpumem_turn) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		member := d.member.Load()
		if member == nil {
			return invalid("%s has joined no budget, so it has no turns", d.public.Info().Name)
		}
		ctx, err := insideOf(outer)
		if err = errors.Join(err, required("turn", out)); err != nil {
			return err
		}
		t := &turn{dev: d, answered: make(chan struct{})}
		ctx, t.withdraw = context.WithCancel(ctx)
		go func() {
			defer close(t.answered)
			t.inside, t.end, t.err = member.BeginTurn(ctx)
			d.SampleReserved()
		}()
		*out = turns.add(t)
		return nil
	})
}

func insideOf(outer C.gpumem_turn) (context.Context, error) {
	if outer == 0 {
		return context.Background(), nil
	}
	t, err := turns.get(outer)
	if err != nil {
		return nil, err
	}
	select {
	case <-t.answered:
		return context.WithoutCancel(t.inside), nil
	default:
		return nil, invalid("the outer turn has not begun")
	}
}

//export gpumem_go_turn_wait
func gpumem_go_turn_wait(handle C.gpumem_turn, timeout C.uint32_t) C.gpumem_status {
	return turns.with(handle, func(t *turn) error {
		var expired <-chan time.Time
		if timeout > 0 {
			expired = time.After(time.Duration(timeout) * time.Millisecond)
		}
		select {
		case <-t.answered:
			return t.err
		case <-expired:
			return fmt.Errorf("%w: the turn has not begun yet; %s", gpumem.ErrBusy, (*core.Budget)(&t.dev.budget).Holders())
		}
	})
}

//export gpumem_go_turn_end
func gpumem_go_turn_end(handle C.gpumem_turn) C.gpumem_status {
	return turns.with(handle, func(t *turn) error {
		turns.remove(t)
		t.withdraw()
		<-t.answered
		t.end()
		return nil
	})
}

// gpumem_go_leave_budgets runs as the process exits, so that no sleep or trim calls the driver while that shuts down.
//
//export gpumem_go_leave_budgets
func gpumem_go_leave_budgets() {
	call(func() (err error) {
		for d := range devices.all {
			err = errors.Join(err, d.member.Load().Close())
		}
		return err
	})
}
