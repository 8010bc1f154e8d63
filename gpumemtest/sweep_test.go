package gpumemtest_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// Poisoning makes driver calls of its own. One that fails must not spoil live data, or be reported as a race or a leak.
func TestEachDriverCallFails(t *testing.T) {
	testdev.SweepWith(t, "host", testdev.Options{}, nil, func(dev *gpumem.Device) error {
		tb := &early{TB: t}
		gpumemtest.Watch(tb, dev)
		defer tb.end()
		return errors.Join(reuse(t, dev), dev.Close())
	})
}

// early runs a test's cleanups when it is told to.
type early struct {
	testing.TB
	cleanups []func()
}

func (u *early) Cleanup(fn func()) { u.cleanups = append(u.cleanups, fn) }

func (u *early) end() {
	for _, fn := range u.cleanups {
		fn()
	}
}

func reuse(t *testing.T, dev *gpumem.Device) error {
	for value := range byte(2) {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		b, err := s.Alloc(64)
		if err != nil {
			return err
		}
		got := make([]byte, 64)
		if err = b.Fill(s, value); err == nil {
			_, err = b.ReaderAt(t.Context(), s).ReadAt(got, 0)
		}
		if err = errors.Join(err, b.Fill(s, 9), s.Close(), b.Free()); err != nil {
			return err
		}
		if !bytes.Equal(got, bytes.Repeat([]byte{value}, 64)) {
			return errors.New("the wrong bytes came back")
		}
	}
	return nil
}
