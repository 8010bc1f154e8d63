package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testmodel"
	"github.com/gpumem/gpumem/share"
)

func TestAClientIsStoppedAndKilledAtEachStep(t *testing.T) {
	s := newServing(t)
	s.serve("--limit", "4MiB", "--max-wait", "1m", s.model("a", 1), s.model("b", 2), s.model("c", 3)).expect("serving 3 models")
	must.Get(s.take(s.attach("c"), 3)) // From here on there is room for one of a and b.

	for _, step := range []string{"attached", "holding", "watching"} {
		victim := s.prepare("client", s.socket, "a", step).start().expect(step)
		victim.stop()
		other := s.attach("b")
		gotB := inBackground(func() error {
			_, err := s.take(other, 2)
			return errors.Join(err, other.Close())
		})
		if step != "attached" {
			s.reaches("b", control.Waiting, 1)
			s.serves("a", 1)
			s.serves("c", 3)
			victim.end(syscall.SIGKILL)
		}
		s.OK(gotB())
		s.reaches("a", control.Unloaded, 0)
	}

	holder := s.attach("a")
	must.Get(s.take(holder, 1))
	waiter := s.prepare("client", s.socket, "b", "holding").start()
	reloader := s.prepare("command", "reload", "--socket", s.socket, "a").start()
	s.reaches("b", control.Waiting, 1)
	s.reaches("a", control.Waiting, 1)
	waiter.stop()
	reloader.stop()
	s.serves("a", 1)
	waiter.end(syscall.SIGKILL)
	reloader.end(syscall.SIGKILL)
	s.reaches("b", control.Unloaded, 0)
	s.reaches("a", control.Loaded, 1)
	s.OK(holder.Close())
	s.serves("b", 2)
	if got := s.status(); got.ReservedBytes != got.LimitBytes || got.Models[0].ReservedBytes != 0 {
		t.Errorf("at the end the status is %+v", got)
	}
}

func TestAKilledClientsOldGenerationComesBack(t *testing.T) {
	s := newServing(t)
	s.serve(s.model("a", 1)).expect("serving")
	victim := s.prepare("client", s.socket, "a", "holding").start().expect("holding")
	victim.stop()
	s.ask(0, "(2.0 MiB old)", "reload", s.model("a", 2))
	s.serves("a", 2)
	victim.end(syscall.SIGKILL)
	testkit.Eventually(t, "only the new generation is left", func() bool { return s.status().ReservedBytes == testmodel.Page })
}

// Each server finds the socket that the one before left.
func TestTheServerEndsUnderClientsAtEachStep(t *testing.T) {
	s := newServing(t)
	big := "big=" + must.Get(filepath.Abs(testmodel.Write("big", 3, 2)))
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP, syscall.SIGTERM} {
		started := inBackground(func() error {
			if status, _, stderr := call(t, "attach", "--wait", "--model", "a", s.socket); status != 0 {
				return errors.New(stderr)
			}
			return nil
		})
		server := s.serve("--limit", "6MiB", "--max-wait", "1m", s.model("a", 1), s.model("busy", 3), big)
		s.OK(started())
		holder, waiter, taker := s.attach("a"), s.attach("big"), s.attach("busy")
		held := must.Get(s.take(holder, 1))
		calls := []func() error{
			inBackground(func() error { return errorOf(holder.WaitForNewer(s.Ctx, held.Generation)) }),
			inBackground(func() error { return errorOf(waiter.TakeAll(s.Ctx)) }),
			inBackground(func() error {
				for {
					m, err := s.take(taker, 3)
					if err = errors.Join(err, m.Free()); err != nil {
						return err
					}
				}
			}),
		}
		reloads := inBackground(func() error {
			for {
				if status, _, stderr := call(t, "reload", "--socket", s.socket, "busy"); status != 0 {
					return fmt.Errorf("status %d: %s", status, stderr)
				}
			}
		})
		s.reaches("big", control.Waiting, 1)
		must.Get(taker.WaitForNewer(s.Ctx, held.Generation+3))

		if signal == syscall.SIGSTOP {
			server.stop()
			s.ask(1, "the server is stopped", "status", "--timeout", "50ms")
			signal = syscall.SIGKILL
		}
		if status := server.end(signal); signal == syscall.SIGTERM && status != 0 {
			t.Errorf("after SIGTERM the status is %d", status)
		}
		for _, outcome := range calls {
			s.Fails(outcome(), share.ErrPeerGone)
		}
		if text := reloads().Error(); !strings.Contains(text, "has gone") && !strings.Contains(text, "nothing is listening") {
			t.Errorf("the reload ended with %s", text)
		}
		s.OK(testmodel.Check(s.Ctx, s.S, held, 1))
	}
}

func errorOf[T any](_ T, err error) error { return err }
