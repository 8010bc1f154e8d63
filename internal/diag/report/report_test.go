package report

import (
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

const hostile = `</title></code>"'><img src=/stolen><script>document.title="run"</script>` + "\u202e\x1b"

// fullPage has name wherever a string can go, and n of everything.
func fullPage(name string, n int) *Page {
	p := &Page{
		Title: name, Subject: name, LiveLabel: name, Notes: []string{name}, Figures: []Figure{{name, name, name}},
		Device: gpumem.DeviceInfo{Name: name, Model: name}, Links: []Link{{name, "javascript:alert(1)"}},
	}
	timeline, sizes, sites := OverEvents(n), &Sizes{}, &Sites{}
	timeline.Title = name
	segments := make([]gpumem.Segment, n)
	for i := range n {
		timeline.Add(float64(i), 1<<30+i*7919%n<<10, 2<<30)
		sizes.Add(i * i)
		sites.Add(slices.Repeat([]Frame{{name, name, i % 1000}}, 1+i%1000/20), Tally{Live: i, Count: 1, Bytes: i})
		segments[i] = gpumem.Segment{Size: 1 << 20, State: []gpumem.SegmentState{gpumem.SegmentInUse, gpumem.SegmentFree}[i%2]}
	}
	p.Timelines, p.Sizes = Section[[]*Timeline]{name, []*Timeline{timeline}}, Section[*Sizes]{name, sizes}
	p.Maps, p.Sites = Section[[]Map]{name, []Map{{name, segments}}}, Section[*Sites]{name, sites}
	return p
}

func render(t *testing.T, p *Page) string {
	t.Helper()
	var out strings.Builder
	if err := p.Write(&out); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func checkOnlyText(t *testing.T, html string) {
	t.Helper()
	for _, markup := range []string{"<img", "<script", "javascript:", "\u202e", "\x1b"} {
		if strings.Contains(html, markup) {
			t.Errorf("the page has %q", markup)
		}
	}
	if !strings.Contains(html, `&lt;/script&gt;\u202e\x1b`) {
		t.Error("the name is not shown")
	}
}

func TestNamesStayText(t *testing.T) { checkOnlyText(t, render(t, fullPage(hostile, 100))) }

func TestInChromium(t *testing.T) {
	html := render(t, fullPage(hostile, 100))
	var fetches atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/" && r.URL.Path != "/favicon.ico" {
			fetches.Add(1)
		}
		fmt.Fprint(w, html)
	}))
	defer server.Close()
	for dark, inUse := range map[bool]uint32{false: 0x2563c9, true: 0x5b9bf5} {
		view := testkit.Browse(t, server.URL, dark)
		checkOnlyText(t, view.DOM)
		// The chart is about half full, which shows that the policy lets the style through.
		if painted := view.Pixels(inUse); painted < 100_000 || len(view.Console) > 0 || fetches.Load() > 0 {
			t.Errorf("dark %v: %d pixels in use, %d fetches, console %q", dark, painted, fetches.Load(), view.Console)
		}
	}
}

func TestSizeIsBounded(t *testing.T) {
	if size := len(render(t, fullPage(strings.Repeat("<", 10_000), 100_000))); size > 2<<20 {
		t.Errorf("the page takes %d bytes", size)
	}
}

func TestTimelineKeepsExtremes(t *testing.T) {
	const events = 1_000_000
	timeline := OverEvents(events)
	for i := range events {
		switch i {
		case 250_001:
			timeline.Add(float64(i), 8<<20, 16<<20)
		case 750_001:
			timeline.Add(float64(i), 0, 2<<20)
		default:
			timeline.Add(float64(i), 1<<20, 2<<20)
		}
	}
	// The top is 1.06 * 16 MiB, so 16, 8, 2 and 1 MiB are 57, 528, 882 and 941 from it.
	c := timeline.Chart().(chart)
	for got, want := range map[string]string{
		c.High:              "M-9 2000V941H120V528H121V941H489V2000",
		c.Low:               "M-9 2000V941H360V1000H361V941H489V2000",
		c.Reserved:          "M-9 2000V882H120V57H121V882H489V2000",
		c.PeakX:             "25.00%",
		c.Bands[15].Title:   "250,000 to 266,666\nin use: 1.0 MiB to 8.0 MiB\nreserved: up to 16.0 MiB",
		c.Y[3].Label:        "12 MiB",
		fmt.Sprint(c.X[1]):  "{20.00% 200,000}",
		roundBytes(9 << 27): "1.125 GiB",
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestTimeAxis(t *testing.T) {
	start := time.Now()
	for span, want := range map[time.Duration]string{time.Second: "200ms", time.Hour: "20m0s", 48 * time.Hour: "10h0m0s"} {
		if got := OverTime(start, start.Add(span)).ticks()[1].Label; got != want {
			t.Errorf("%v: the first tick is %s, want %s", span, got, want)
		}
	}
}

func TestMapWrapsAndGroups(t *testing.T) {
	d := Map{Segments: []gpumem.Segment{
		{Ptr: 0x1000, Size: 1536 << 10, State: gpumem.SegmentInUse},
		{Ptr: 0x2000, Size: 1024, State: gpumem.SegmentInUse}, {Size: 1024, State: gpumem.SegmentFree}, {Size: 1024, State: gpumem.SegmentInUse},
		{Ptr: 0x3000, Size: 509 << 10, State: gpumem.SegmentPending, Stream: 7},
		{Ptr: 0x4000, Size: 1 << 20, State: gpumem.SegmentFree},
	}}.Drawing().(*drawing)
	want := []piece{
		{"0.00%", "100.00%", 0, "used odd", "in use: 1.5 MiB at 0x1000"},
		{"0.00%", "50.00%", 20, "used odd", "in use: 1.5 MiB at 0x1000"},
		{"50.00%", "0.29%", 20, "small", "2.0 KiB in use by 2 small blocks, in 3.0 KiB at 0x2000"},
		{"50.29%", "49.71%", 20, "pending", "pending: 509.0 KiB at 0x3000, stream 0x7"},
		{"0.00%", "100.00%", 40, "free", "free: 1.0 MiB at 0x4000"},
	}
	if !slices.Equal(d.Pieces, want) || d.Blocks != 3 || d.Free != 1025<<10 {
		t.Errorf("got %+v", d)
	}
}

func TestSizeClasses(t *testing.T) {
	for size, want := range map[int]string{1: "256 B", 256: "256 B", 257: "1 KiB", 1024: "1 KiB", 1025: "4 KiB", 1 << 30: "1 GiB", math.MaxInt: "4 EiB"} {
		var s Sizes
		s.Add(size)
		if rows := s.Rows().([]sizeRow); len(rows) != 1 || rows[0].UpTo != want {
			t.Errorf("%d is in %+v, want %s", size, rows, want)
		}
	}
}

func TestSitesAddUp(t *testing.T) {
	var s Sites
	for line := range 15 {
		s.Add([]Frame{{Line: line}, {Function: "heavy"}}, Tally{Live: line, Count: 1, Bytes: 5})
		s.Add([]Frame{{Line: line}, {Function: "light"}}, Tally{Count: 2})
	}
	rows := s.Rows().([]*site)
	first, rest := rows[0], rows[len(rows)-1]
	if len(rows) != 11 || first.Tally != (Tally{14, 3, 5}) || first.Stack[1].Function != "heavy" || rest.Tally != (Tally{10, 15, 25}) {
		t.Errorf("%d rows, from %+v to %+v", len(rows), first, rest)
	}
}
