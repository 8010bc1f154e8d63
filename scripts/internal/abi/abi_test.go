package main

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestPlantedChanges(t *testing.T) {
	const wake = "gpumem_status gpumem_pool_wake(gpumem_pool pool);"
	header := read("../../../cmd/libgpumem/gpumem.h")
	withMinor := func(text string, minor int) string {
		return regexp.MustCompile(minorLine+`\d+`).ReplaceAllString(text, fmt.Sprint(minorLine, minor))
	}
	before := must.Get(describe(withMinor(header, 5)))
	for _, c := range []struct {
		name, old, new string
		minor          int
		want           string
	}{
		{"comments", "/* Errors */", "// Failures; {\n", 5, ""},
		{"line ends", "\n", "\r\n", 5, ""},
		{"layout", "(const char *name, gpumem_device *device)", "( const char* name,\n\tgpumem_device * device )", 5, ""},
		{"fields apart", "size_t limit, reserved,", "size_t limit; size_t reserved,", 5, ""},
		{"a new function", wake, wake + "void gpumem_new(void);", 6, ""},
		{"a new last field", "} gpumem_pool_stats;", "int32_t more; } gpumem_pool_stats;", 6, ""},
		{"a new function, unannounced", wake, wake + "void gpumem_new(void);", 5, "raise GPUMEM_ABI_MINOR"},
		{"a new field, unannounced", "} gpumem_pool_stats;", "int32_t more; } gpumem_pool_stats;", 5, "int32_t more"},
		{"a new constant, unannounced", wake, wake + "\n#define GPUMEM_NEW 1\n", 5, "GPUMEM_NEW"},
		{"a lower minor", wake, wake, 4, "fallen"},
		{"another major", "GPUMEM_ABI_MAJOR 1", "GPUMEM_ABI_MAJOR 2", 6, "GPUMEM_ABI_MAJOR 1"},
		{"a function gone", wake, "", 6, "gpumem_pool_wake"},
		{"a parameter's type", "size_t keep", "uint32_t keep", 6, "gpumem_pool_trim"},
		{"parameters swapped", "size_t size, size_t alignment", "size_t alignment, size_t size", 6, "gpumem_alloc"},
		{"a constant's value", "GPUMEM_BUSY 6", "GPUMEM_BUSY 11", 6, "GPUMEM_BUSY 6"},
		{"a handle's type", "uint64_t gpumem_pool;", "uint32_t gpumem_pool;", 6, "uint64_t gpumem_pool;"},
		{"fields swapped", "in_use, graphs", "graphs, in_use", 6, "size_t in_use"},
		{"a field in the middle", "int32_t ordinal;", "int32_t ordinal, more;", 6, "size_t memory"},
		{"an array's length", "name[32]", "name[64]", 6, "name[32]"},
		{"a longer struct with no struct_size", "added, removed;", "added, removed, more;", 6, "gpumem_counter has exactly"},
		{"packing", wake, wake + "\n#pragma pack(1)\n", 6, "cannot record"},
		{"a condition", wake, "#if 0\n" + wake + "\n#endif\n", 6, "cannot record"},
	} {
		if !strings.Contains(header, c.old) {
			t.Fatalf("%s: the header lacks %q", c.name, c.old)
		}
		after, err := describe(withMinor(strings.ReplaceAll(header, c.old, c.new), c.minor))
		if err == nil {
			err = compare(before, after)
		}
		if (err == nil) != (c.want == "") || !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%s: got %v, want %q", c.name, err, c.want)
		}
	}
}
