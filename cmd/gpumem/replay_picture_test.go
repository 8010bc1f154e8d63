package main

import (
	"bytes"
	"fmt"
	"image/png"
	"os"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// Only the table of reserved memory has these swatches on the page of a replay.
func TestManualsPictureHasTheBreakdown(t *testing.T) {
	picture := testkit.View{Picture: must.Get(png.Decode(bytes.NewReader(must.Get(os.ReadFile("../../docs/report.png")))))}
	_, html := replayToPage(t, writeLog(t, "allocate,a,8,0"))
	for part, colour := range map[string]uint32{"graphs": 0x8250c8, "retired": 0x8a5a44} {
		wantAll(t, html, fmt.Sprintf("--%s: #%06x", part, colour))
		if picture.Pixels(colour) < 50 {
			t.Errorf("docs/report.png has no swatch for %s; take it again", part)
		}
	}
}
