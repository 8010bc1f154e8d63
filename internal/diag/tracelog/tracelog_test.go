package tracelog

import (
	"io"
	"strings"
	"testing"
	"time"
)

func TestClockWrapsAtMidnight(t *testing.T) {
	for at, want := range map[time.Duration]string{
		0:                                 "00:00:00.000000",
		25*time.Hour + 62*time.Second + 1: "01:01:02.000000",
		-time.Microsecond:                 "23:59:59.999999",
	} {
		var out strings.Builder
		w := NewWriter(&out)
		if err := w.Write(Row{Time: at, Action: Free}); err != nil {
			t.Fatal(err)
		}
		if err := w.Flush(); err != nil || out.String() != Header+"\n0,"+want+",free,(nil),0,0x0\n" {
			t.Errorf("%v is written as %q, %v; want %s", at, out.String(), err, want)
		}
	}
}

func TestWriteMakesNoGarbage(t *testing.T) {
	w := NewWriter(io.Discard)
	if allocs := testing.AllocsPerRun(1000, func() { _ = w.Write(Row{Action: Allocate, Pointer: 1 << 40, Size: 1 << 30}) }); allocs != 0 {
		t.Errorf("%v allocations for each row", allocs)
	}
}
