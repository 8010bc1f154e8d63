package observe

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/google/pprof/profile"

	"github.com/gpumem/gpumem/internal/diag/callsite"
)

// WriteTo writes the profile for go tool pprof. It has the heap profile's four sample types, and the labels "kind"
// and "allocator".
func (p *Profile) WriteTo(w io.Writer) (n int64, err error) {
	data, err := p.encode()
	if err == nil && w == nil {
		err = errNoWriter
	}
	if err == nil {
		n, err = data.WriteTo(w)
	}
	return n, fail("write the profile", err)
}

// ServeHTTP serves what [Profile.WriteTo] writes, so that go tool pprof can open a URL.
func (p *Profile) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	data, err := p.encode()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", `attachment; filename="gpumem.pb.gz"`)
	_, _ = data.WriteTo(w) // A failure means that the client has gone.
}

var errNoWriter = errors.New("the writer is nil")

func fail(op string, cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("observe: %s: %w", op, cause)
}

func (p *Profile) encode() (*bytes.Buffer, error) {
	if p == nil || p.detach == nil {
		return nil, errors.New("the profile was never started; get one from StartProfile")
	}
	program, _ := os.Executable() // only a title
	e := profileEncoder{functions: map[[2]string]*profile.Function{}, locations: map[profile.Line]*profile.Location{}}
	e.out = &profile.Profile{
		SampleType: []*profile.ValueType{
			{Type: "alloc_objects", Unit: "count"}, {Type: "alloc_space", Unit: "bytes"},
			{Type: "inuse_objects", Unit: "count"}, {Type: "inuse_space", Unit: "bytes"},
		},
		DefaultSampleType: "inuse_space",
		PeriodType:        &profile.ValueType{Type: "space", Unit: "bytes"},
		Period:            int64(p.rate),
		TimeNanos:         time.Now().UnixNano(),
		Comments:          []string{"gpumem allocations on " + p.device + " since " + p.started.Format(time.RFC3339)},
		// Already resolved, so pprof looks for no binary.
		Mapping: []*profile.Mapping{{ID: 1, File: filepath.Base(program), HasFunctions: true, HasFilenames: true, HasLineNumbers: true, HasInlineFrames: true}},
	}
	for _, site := range p.Sites() {
		e.add(site)
	}
	var data bytes.Buffer
	return &data, e.out.Write(&data)
}

type profileEncoder struct {
	out       *profile.Profile
	functions map[[2]string]*profile.Function
	locations map[profile.Line]*profile.Location
}

func (e *profileEncoder) add(site Site) {
	sample := &profile.Sample{
		Value: []int64{site.AllocObjects, site.AllocBytes, site.InUseObjects, site.InUseBytes},
		Label: map[string][]string{"kind": {site.Kind.String()}, "allocator": {validText(site.Allocator)}},
	}
	if len(site.Frames) == 0 {
		site.Frames = []runtime.Frame{{Function: callsite.Unknown}}
	}
	for _, frame := range site.Frames {
		sample.Location = append(sample.Location, e.location(frame))
	}
	e.out.Sample = append(e.out.Sample, sample)
}

func (e *profileEncoder) location(frame runtime.Frame) *profile.Location {
	key := [2]string{frame.Function, frame.File}
	if e.functions[key] == nil {
		e.functions[key] = &profile.Function{ID: uint64(len(e.functions) + 1), Name: frame.Function, Filename: frame.File}
		e.out.Function = append(e.out.Function, e.functions[key])
	}
	line := profile.Line{Function: e.functions[key], Line: int64(frame.Line)}
	if e.locations[line] == nil {
		e.locations[line] = &profile.Location{ID: uint64(len(e.locations) + 1), Mapping: e.out.Mapping[0], Line: []profile.Line{line}}
		e.out.Location = append(e.out.Location, e.locations[line])
	}
	return e.locations[line]
}

// validText is for formats whose readers refuse anything but UTF-8.
func validText(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
