package gpumemtest_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestChecksUnderTheStandInDriver(t *testing.T) {
	inner, err := testdev.OpenCore("cuda:0", testdev.Options{Library: standin.New(t, standin.Config{}).Path})
	if err != nil {
		t.Fatal(err)
	}
	f := fakeTest(func(tb testing.TB) {
		r := &checked{Rig: testdev.Rig{Dev: (*gpumem.Device)(inner)}.For(tb)}
		gpumemtest.Watch(tb, r.Dev)
		r.a, r.b = r.NewStream(), r.NewStream()
		gpumemtest.FailAlloc(tb, r.Dev, 2)
		leaked, err := r.a.Alloc(size)
		r.OK(errors.Join(err, leaked.Fill(r.a, 1), leaked.Fill(r.b, 1)))
		if _, err := r.a.Alloc(size); !errors.Is(err, gpumem.ErrOutOfMemory) {
			t.Errorf("got %v, want ErrOutOfMemory", err)
		}
		gpumemtest.Stall(tb, r.a)
	})
	f.wantErrors(t, []string{gpumem.ErrLeak.Error()}, []string{"leak", t.Name()})
	if logs := strings.Join(f.logs, ""); !strings.Contains(logs, "race detection and poisoning are off") {
		t.Errorf("it logs %q", logs)
	}
}
