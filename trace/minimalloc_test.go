package trace

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"
)

const problem = "id,lower,upper,size\nb1,3,9000,4096\nb2,0,3,100\nb3,0,9000,7\n"

var resavedProblems = []string{
	problem,
	gzipped(problem),
	inUTF16(binary.LittleEndian, "\ufeff"+replace(problem, ",", "\t", "\n", "\r\n")),
	replace(strings.ToUpper(problem), ",", ";", "9000", "9 000", "4096", "4.096"),
	replace(problem, "size", "size,offset", "4096", "4096,0"),
	mapRows(problem, func(c []string) string { return c[3] + "," + c[2] + "," + c[1] }),
}

func TestMinimallocFreesBeforeItAllocates(t *testing.T) {
	const want = "allocate 3 100, allocate 4 7, free 3 100, allocate 2 4096, free 2 4096, free 4 7"
	for _, file := range resavedProblems {
		if got := mustRead(t, file); summary(got) != want || got.Format != "minimalloc" || got.Notes != nil {
			t.Errorf("%q: got %s", file, summary(got))
		}
	}
	for _, leftOut := range []string{"b4,5,5,1", "Total,3,18003,4203", "SUM,,,4203"} {
		if got := mustRead(t, problem+leftOut+"\n"); summary(got) != want || len(got.Notes) != 1 {
			t.Errorf("with %s: got %s and %q", leftOut, summary(got), got.Notes)
		}
	}
	if got := mustRead(t, problem+"total,0,1,5"); len(got.Events) != 8 {
		t.Errorf("with a buffer called total: got %s", summary(got))
	}
}

func TestMalformedMinimalloc(t *testing.T) {
	for file, want := range map[string]string{
		problem + "b,5,4,1":              "line 5: upper 4 is below lower 5",
		problem + "b,x,4,1":              `line 5: lower "x" is not a whole number`,
		problem + "b,1,4,-1":             `line 5: size "-1" is negative`,
		problem + "b,1,4\n":              "line 5: the header has 4 fields",
		replace(problem, "upper", "top"): "line 1: the header has no upper column; it should be id,lower,upper,size",
	} {
		_, err := Read(strings.NewReader(file))
		if _, ok := errors.AsType[*ParseError](err); !ok || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// The figures come from Python: by summing the buffers live at each start, and by walking the snapshot backwards.
func TestOtherProjectsFiles(t *testing.T) {
	for name, want := range map[string]struct{ events, peak, leftovers, stacks, frames int }{
		"minimalloc-A.csv":                {2 * 154, 1048576, 0, 0, 0},
		"minimalloc-K.csv":                {2 * 454, 1048576, 0, 0, 0},
		"torch-snapshot-inference.pickle": {223 + 2*1280, 1736962048, 223, 54, 95020},
	} {
		t.Run(name, func(t *testing.T) {
			log, err := ReadFile(filepath.Join("..", "..", "shared", "public", name))
			if errors.Is(err, fs.ErrNotExist) {
				t.Skip(err)
			} else if err != nil {
				t.Fatal(err)
			}
			stacks, frames := map[*Stack]bool{}, 0
			for _, e := range log.Events {
				if e.Stack != nil {
					stacks[e.Stack], frames = true, frames+len(e.Stack.Frames)
				}
			}
			p, _ := newPlan(log)
			got := struct{ events, peak, leftovers, stacks, frames int }{len(log.Events), p.peakLive, len(p.leftovers), len(stacks), frames}
			if got != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
		})
	}
}

func FuzzReadMinimalloc(f *testing.F) {
	for _, file := range resavedProblems {
		f.Add([]byte(file))
	}
	f.Fuzz(readsAndWritesBack)
}

func TestMinimallocDialects(t *testing.T) {
	for file, want := range map[string]int{
		"id,lower,upper,size\nx,-1,3,1000\ny,2,5,2000\n":                        3000,
		"id;lower;upper;size\nx;-2 000;\u22121 500;1000\ny;-1500;5;2000\n":      2000,
		"id,start,end,size\nx,0,3,1000\ny,3,5,2000\n":                           3000,
		"buffer_id,begin,end,size\nx,0,2,1000\ny,3,3,2000\n":                    2000,
		"buffer,start,upper,size\nx,0,3,1000\ny,3,5,2000\n":                     2000,
		"id,lower,End,size\nx,0,3,1000\nid,lower,end,size\ny,3,5,2000\n":        3000,
		"id,lower,upper,size,start,end\nx,0,3,1000,a,b\ny,3,5,2000,a,b\n":       2000,
		"id,lower,upper,size,alignment,gaps\nx,0,9,1000,4,2-6\ny,3,5,2000,1,\n": 3000,
	} {
		got := mustRead(t, file)
		if p, _ := newPlan(got); p.peakLive != want || (got.Notes != nil) != strings.Contains(file, "gaps") {
			t.Errorf("%q: got a peak of %d and %q, want %d", file, p.peakLive, got.Notes, want)
		}
	}
	for row, want := range map[string]string{
		"x,5,3,1":                   "end 3 is below start 5; a buffer lives from start up to and including end",
		"x,0,9223372036854775807,1": "is too large",
		"x,--1,3,1":                 `start "--1" is not a whole number`,
	} {
		if _, err := Read(strings.NewReader("id,start,end,size\n" + row + "\n")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
