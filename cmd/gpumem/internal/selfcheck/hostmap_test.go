package selfcheck

import (
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestHostmapCheck(t *testing.T) {
	path, detail, err := hostmapCheck(t.Context(), testdev.Open(t))
	if err != nil || path == "" || path == "mirror" && !strings.Contains(detail, "not gdrcopy: ") {
		t.Errorf("got %q, %q, %v", path, detail, err)
	}
}

// tiring runs its first launch, which is that of the proof at set-up, and loses the rest.
type tiring struct {
	driver.Device
	launches int
}

func (d *tiring) Launch(s driver.Stream, l *driver.Launch) error {
	if d.launches++; d.launches > 1 {
		return nil
	}
	return d.Device.Launch(s, l)
}

func TestHostmapCheckNoticesLostBytes(t *testing.T) {
	dev, err := testdev.OpenCore("host", testdev.Options{Wrap: func(d driver.Device) driver.Device { return &tiring{Device: d} }})
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	if path, _, err := hostmapCheck(t.Context(), (*gpumem.Device)(dev)); path != "mirror" || err == nil || !strings.Contains(err.Error(), "changed") {
		t.Errorf("got %q, %v", path, err)
	}
}
