package standin

import (
	"cmp"
	_ "embed" // for the C source
	"sync"
	"testing/fstest"

	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// SetMemoryNode makes the GPUs' memory pose as a NUMA node.
func (d *Driver) SetMemoryNode(node int) { d.call("standin_set_memory_node", "", node, 0) }

//go:embed libgdrapi/gdrapi.c
var gdrapiSource string

func gdrapiBuilder(prelude string) func() ([]byte, error) {
	return sync.OnceValues(func() ([]byte, error) {
		return compile(fstest.MapFS{"gdrapi.c": {Data: []byte(prelude + gdrapiSource)}})
	})
}

var libgdrapi, oldLibgdrapi = gdrapiBuilder(""), gdrapiBuilder("#define NO_INFO_V2\n")

// GDRConfig says what GDRCopy to pose as. The zero value is a healthy 2.5 with write-combined mappings.
type GDRConfig struct {
	LibraryVersion, ModuleVersion int  // such as 201 for 2.1; a library before 204 has no gdr_get_info_v2
	MappingType                   int  // a gdr_mapping_type_t
	NoModule                      bool // gdr_open fails
	DMABuf                        bool // it maps through the driver, as 2.6 does without the module
	Disconnected                  bool // mappings succeed, and show other memory than the GPU's
}

// GDRCopy is one copy of a stand-in for libgdrapi.
type GDRCopy struct {
	// Path is the library to load in place of libgdrapi.so.2.
	Path string

	control Driver // The two libraries are controlled alike.
}

// NewGDRCopy builds a libgdrapi that maps d's memory. The test fails at its end if a call has broken a rule or
// anything has not been given back.
func (d *Driver) NewGDRCopy(cfg GDRConfig) *GDRCopy {
	d.t.Helper()
	build, version := libgdrapi, cmp.Or(cfg.LibraryVersion, 205)
	if version < 204 {
		build = oldLibgdrapi
	}
	path := install(d.t, build)
	lib, err := ffi.Load(path)
	if err != nil {
		d.t.Fatal(err)
	}
	g := &GDRCopy{Path: path, control: Driver{t: d.t, lib: lib}}
	for name, value := range map[string]int{
		"library_version": version, "module_version": cmp.Or(cfg.ModuleVersion, 205), "mapping_type": cmp.Or(cfg.MappingType, 1),
		"dma_buf": number(cfg.DMABuf), "no_module": number(cfg.NoModule), "disconnected": number(cfg.Disconnected), "pinnable": int(d.lib.Symbol("standin_pinnable")),
	} {
		g.control.set(name, value)
	}
	d.t.Cleanup(func() {
		if problems := g.control.TakeViolations() + g.Live(); problems != "" {
			d.t.Errorf("the stand-in GDRCopy was misused, or still holds something:\n%s", problems)
		}
	})
	return g
}

// Fail makes the nth call from now fail. An nth of 0 cancels the failure.
func (g *GDRCopy) Fail(nth int) { g.control.set("countdown", nth) }

// FailurePending reports whether the call that Fail chose is still to come.
func (g *GDRCopy) FailurePending() bool { return g.control.FailurePending() }

// Copies counts the copies to and from mappings.
func (g *GDRCopy) Copies() int { return g.control.call("standin_copies", "", 0, 0) }

// Live lists the sessions and pins that callers hold.
func (g *GDRCopy) Live() string { return g.control.Live() }
