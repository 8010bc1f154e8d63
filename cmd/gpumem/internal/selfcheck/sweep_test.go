package selfcheck

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// A check that meets a failing call must name it, and not report wrong bytes. These are the checks that need no
// socket and no particular file system.
func TestEachDriverCallFails(t *testing.T) {
	for _, c := range checks {
		if c.ranks || slices.Contains([]string{"share", "direct-io", "models", "budget"}, c.name) {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			testdev.SweepSample(t, func(dev *gpumem.Device) (err error) {
				w := &worker{ctx: t.Context(), dev: dev}
				if w.s, err = dev.NewStream(); err != nil {
					return err
				}
				_, _, err = w.run(c)
				// A worker that has failed exits with its buffers.
				if closed := dev.Close(); !errors.Is(err, faulty.ErrInjected) || !errors.Is(closed, gpumem.ErrLeak) {
					return errors.Join(err, closed)
				}
				return fmt.Errorf("%w: %v", faulty.ErrInjected, err) //nolint:errorlint // It may hold the leak too.
			})
		})
	}
}
