package cuda

import (
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/drivertest"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

var errForbidden = driver.Unsupported("the test forbids registration")

// unregistering is a device on a system that refuses cuMemHostRegister.
type unregistering struct{ *Device }

func (unregistering) RegisterWords(addr uintptr, size int) (driver.Words, error) {
	return driver.Words{Host: addr, Size: size, Refusal: errForbidden}, nil
}

// Pinned memory comes from cuMemHostAlloc here, and the CPU stores and waits for the streams.
func TestContractWithoutRegistration(t *testing.T) {
	run := func(t *testing.T, ordinal int, library string) {
		drivertest.Run(t, func(t *testing.T) driver.Device {
			d, err := Open(ordinal, Config{Library: library})
			if err != nil {
				t.Fatal(err)
			}
			d.pinned.refused(errForbidden)
			return unregistering{d}
		})
	}
	t.Run("standin", func(t *testing.T) {
		lib := standin.New(t, standin.Config{})
		run(t, 0, lib.Path)
		if n := lib.Calls("cuMemHostRegister"); n != 0 {
			t.Errorf("memory was registered %d times", n)
		}
	})
	t.Run("gpu", func(t *testing.T) { run(t, gpuOrdinal(t), "") })
}
