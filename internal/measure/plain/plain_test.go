package plain

import (
	"bytes"
	"errors"
	"testing"
	"testing/fstest"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

// library copies only once the stream is synchronised, and has no cuMemAlloc.
const library = `
#include <stdlib.h>
#include <string.h>
#define EXPORT __attribute__((visibility("default")))
static void *to, *from;
static size_t size;
EXPORT int cuMemcpyHtoDAsync_v2(void *d, void *s, size_t n, long stream) { to = d, from = s, size = n; return stream != 7; }
EXPORT int cuMemcpyDtoHAsync_v2(void *d, void *s, size_t n, long stream) { to = d, from = s, size = n; return stream != 7; }
EXPORT int cuStreamSynchronize(long stream) { memcpy(to, from, size); return stream != 7; }
EXPORT int cuMemHostAlloc(void **out, size_t n, unsigned flags) { *out = calloc(1, n); return flags; }
EXPORT int cuMemFreeHost(void *p) { free(p); return 0; }
`

func TestCallsWaitAndReportFailures(t *testing.T) {
	d, err := Load(standin.Build(t, fstest.MapFS{"library.c": {Data: []byte(library)}}))
	if err != nil {
		t.Fatal(err)
	}
	addr, err := d.Pin(6)
	if err != nil {
		t.Fatal(err)
	}
	memory := driver.Bytes(addr, 6)
	copy(memory, "ab")
	err = errors.Join(d.Upload(7, addr+2, addr, 2), d.Download(7, addr+4, addr+2, 2))
	if err != nil || !bytes.Equal(memory, []byte("ababab")) {
		t.Errorf("two copies gave %q, %v", memory, err)
	}
	if err := d.Upload(8, addr+2, addr, 2); cu.ResultOf(err) != cu.ERROR_INVALID_VALUE {
		t.Errorf("a refused copy gave %v", err)
	}
	if err := d.AllocAndFree(1); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("a missing function gave %v", err)
	}
	if err := d.Unpin(addr); err != nil {
		t.Error(err)
	}
}
