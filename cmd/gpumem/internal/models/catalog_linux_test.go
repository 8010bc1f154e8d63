package models

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testmodel"
	"github.com/gpumem/gpumem/safetensors"
	"github.com/gpumem/gpumem/share"
)

const patient = time.Minute

func TestIdleModelsMakeRoomLeastRecentlyUsedFirst(t *testing.T) {
	r := newRig(t, 3, 0)
	for i, name := range []string{"a", "b", "c", "d"} {
		r.add(name, 1, byte(i))
	}
	a, b, c := r.use("a", 0), r.use("b", 1), r.use("c", 2)
	r.OK(b.Close())
	r.reaches("a loaded 1 1, b loaded 0 1, c loaded 1 1, d unloaded 0 0")
	r.OK(a.Close())
	r.reaches("a loaded 0 1, b loaded 0 1, c loaded 1 1, d unloaded 0 0")
	r.use("d", 3)
	r.reaches("a loaded 0 1, b unloaded 0 0, c loaded 1 1, d loaded 1 1")
	r.OK(c.Close())
	r.reaches("a loaded 0 1, b unloaded 0 0, c loaded 0 1, d loaded 1 1")
	if freed := r.catalog.unloadFor(1); freed != page {
		t.Errorf("unloadFor(1) freed %d", freed)
	}
	r.reaches("a unloaded 0 0, b unloaded 0 0, c loaded 0 1, d loaded 1 1")
	if freed := r.catalog.unloadFor(3 * page); freed != page {
		t.Errorf("with one idle model, unloadFor freed %d", freed)
	}
	r.use("b", 1)
}

func TestWaitersAreServedInOrderAndHoldUpNobody(t *testing.T) {
	r := newRig(t, 3, patient)
	r.add("a", 2, 1)
	r.add("b", 2, 2)
	r.add("c", 2, 3)
	r.add("d", 1, 4)
	a := r.use("a", 1)
	c, gotC := r.useLater("c", 3)
	r.reaches("a loaded 1 2, b unloaded 0 0, c waiting 1 0, d unloaded 0 0")
	_, gotB := r.useLater("b", 2)
	r.reaches("a loaded 1 2, b waiting 1 0, c waiting 1 0, d unloaded 0 0")
	r.OK(r.use("a", 1).Close(), r.use("d", 4).Close())
	r.reaches("a loaded 1 2, b waiting 1 0, c waiting 1 0, d loaded 0 1") // Unloading d would help neither.
	r.OK(a.Close(), gotC())
	r.reaches("a unloaded 0 0, b waiting 1 0, c loaded 1 2, d unloaded 0 0")
	r.OK(c.Close(), gotB())
}

func TestWhatCannotFitFails(t *testing.T) {
	r := newRig(t, 3, 50*time.Millisecond)
	r.Fails(r.change(control.OpAdd, "huge", r.write("huge", 4, 1)), gpumem.ErrOutOfMemory, "needs 8.0 MiB", "limit is 6.0 MiB")
	r.add("a", 2, 1)
	r.add("b", 2, 2)
	a, b := r.use("a", 1), r.attach("b")
	_, err := r.take(b, 2)
	r.Fails(err, gpumem.ErrOutOfMemory, `"b"`, "within 50ms", `"a" holds 4.0 MiB with 1 client`)
	r.Fails(r.change(control.OpReload, "a", ""), gpumem.ErrOutOfMemory, "generation 1 stays in service", "remove the model and add it again")
	r.OK(a.Close())
	r.reaches("a loaded 0 2, b unloaded 0 0")
	must.Get(r.take(b, 2))
}

func TestAWaitEndsWithItsClientItsModelOrTheServer(t *testing.T) {
	r := newRig(t, 1, patient)
	r.add("a", 1, 1)
	r.add("b", 1, 2)
	r.add("c", 1, 3)
	r.use("a", 1)
	client, outcome := r.useLater("b", 2)
	r.reaches("a loaded 1 1, b waiting 1 0, c unloaded 0 0")
	r.OK(client.Close())
	r.Fails(outcome(), gpumem.ErrClosed)
	r.reaches("a loaded 1 1, b unloaded 0 0, c unloaded 0 0")

	_, first := r.useLater("b", 2)
	_, second := r.useLater("b", 2)
	_, third := r.useLater("c", 3)
	r.reaches("a loaded 1 1, b waiting 2 0, c waiting 1 0")
	r.OK(r.change(control.OpRemove, "b", ""))
	r.Fails(first(), share.ErrNotFound, "removed")
	r.Fails(second(), share.ErrNotFound, "removed")
	r.OK(r.catalog.Close())
	r.Fails(third(), share.ErrPeerGone)
}

func TestAReloadReplacesInOneStep(t *testing.T) {
	r := newRig(t, 0, 0)
	r.add("a", 1, 1)
	client := r.attach("a")
	old := must.Get(r.take(client, 1))
	newer := later(func() error {
		_, err := client.WaitForNewer(r.Ctx, old.Generation)
		return err
	})
	r.write("a", 2, 2)
	proceed := r.stallNextLoad()
	reloaded := later(func() error { return r.change(control.OpReload, "", "") })
	r.reaches("a loading 1 3")
	r.OK(r.use("a", 1).Close())
	proceed <- nil
	r.OK(reloaded(), newer())
	must.Get(r.take(client, 2))
	r.OK(testmodel.Check(r.Ctx, r.S, old, 1))
	if got := r.catalog.Status().Models[0]; got.OldBytes != page || got.Generation != old.Generation+1 {
		t.Errorf("the status is %+v", got)
	}
	r.OK(old.Free())
	r.reaches("a loaded 1 2")

	r.OK(r.change(control.OpRemove, "a", ""))
	r.reaches("a removed 0 2")
	_, err := client.TakeAll(r.Ctx)
	r.Fails(err, share.ErrNotFound, `"a"`)
	r.add("a", 1, 3)
	must.Get(r.take(client, 3))
	r.reaches("a loaded 1 3")
	r.OK(client.Close())
	r.reaches("a loaded 0 1")
}

func TestAFailedReloadLeavesTheOldGeneration(t *testing.T) {
	r := newRig(t, 0, 0)
	r.add("a", 1, 1)
	r.add("b", 1, 1)
	file := filepath.Join(r.write("a", 1, 2), "model.safetensors")
	fails := func(err error, why string) {
		t.Helper()
		r.Fails(err, nil, `"a"`, "generation 1 stays in service", why)
		r.Fails(errors.New(r.catalog.Status().Models[0].Error), nil, why)
		r.OK(r.use("a", 1).Close())
		r.reaches("a loaded 0 1, b loaded 0 1")
	}
	fails(r.change(control.OpReload, "a", filepath.Join(r.folder, "missing")), "missing")

	proceed := r.stallNextLoad()
	reloaded := later(func() error { return r.change(control.OpReload, "a", "") })
	r.reaches("a loading 0 2, b loaded 0 1")
	r.OK(os.Truncate(file, page/2))
	proceed <- nil
	fails(reloaded(), "tensor")

	r.write("b", 1, 5)
	fails(r.change(control.OpReload, "", ""), "model.safetensors")
	r.use("b", 5)

	r.OK(r.change(control.OpReload, "a", r.write("elsewhere", 1, 6)))
	r.write("elsewhere", 1, 7)
	r.OK(r.change(control.OpReload, "a", ""))
	r.use("a", 7)
	if got := r.catalog.Status().Models[0].Error; got != "" {
		t.Errorf("the status still says %q", got)
	}
}

func TestBadChangesChangeNothing(t *testing.T) {
	r := newRig(t, 0, 0)
	_, err := r.attach("").TakeAll(r.Ctx)
	r.Fails(err, share.ErrNotFound, "no model")
	r.add("a", 1, 1)
	other := r.write("other", 1, 2)
	r.Fails(r.change(control.OpAdd, "a", other), nil, "already")
	r.Fails(r.change(control.OpAdd, "b\x1b[2J", other), nil, `"b\x1b[2J" cannot name a model`)
	r.Fails(r.change(control.OpAdd, "b", ""), nil, `"b"`)
	r.Fails(r.change(control.OpRemove, "b", ""), share.ErrNotFound)
	r.Fails(r.change(control.OpReload, "", other), share.ErrNotFound)
	r.stallNextLoad() <- errors.New("the disk failed")
	r.Fails(r.change(control.OpAdd, "b", other), nil, "the disk failed")

	r.stallNextLoad()
	added := later(func() error { return r.change(control.OpAdd, "b", other) })
	r.reaches("a loaded 0 1, b loading 0 1")
	r.OK(r.change(control.OpRemove, "b", ""))
	r.Fails(added(), share.ErrNotFound, "removed")
	r.reaches("a loaded 0 1")
	r.use("a", 1)
}

func TestALoadKeepsItsRoomAndOutlivesItsClient(t *testing.T) {
	r := newRig(t, 2, 0)
	r.add("a", 2, 1)
	r.add("b", 1, 2)
	proceed := r.stallNextLoad()
	client, outcome := r.useLater("a", 1)
	r.reaches("a loading 1 2, b unloaded 0 0")
	_, err := r.catalog.dev.NewAllocator(gpumem.AllocatorConfig{Budget: r.budget, Reserve: page})
	r.Fails(err, gpumem.ErrOutOfMemory)
	r.OK(client.Close())
	r.Fails(outcome(), gpumem.ErrClosed)
	proceed <- nil
	r.reaches("a loaded 0 2, b unloaded 0 0")
}

func TestAModelOfAnyShapeFitsTheRoomThatItWasGiven(t *testing.T) {
	r := newRig(t, 2, 0)
	random := rand.New(rand.NewPCG(1, 2))
	for range 20 {
		// Each size is one above a multiple of the alignment, which wastes the most, and together they fill the pages.
		tensors := map[string]gpumem.Tensor{}
		for left := 2*page - alignment; left > alignment; {
			size := 1 + alignment*random.IntN(min(left/alignment, 1<<(8+random.IntN(6))))
			tensors[fmt.Sprintf("%04d", random.IntN(100)*100+len(tensors))] = r.Tensor(gpumem.Host, dtype.Uint8, size)
			left -= size + alignment
		}
		r.OK(safetensors.Save(r.Ctx, r.S, filepath.Join(r.folder, "model.safetensors"), tensors), r.change(control.OpAdd, "a", r.folder))
		client := r.attach("a")
		must.Get(client.TakeAll(r.Ctx))
		r.reaches("a loaded 1 2")
		r.OK(client.Close(), r.change(control.OpRemove, "a", ""))
		r.reaches("")
	}
}

func TestClientsAndChangesAtOnce(t *testing.T) {
	r := newRig(t, 3, patient)
	const count = 4
	for i := range count {
		r.add(fmt.Sprint(i), 1, byte(i))
	}
	var all sync.WaitGroup
	for worker := range 5 {
		all.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(worker)))
			for range 15 {
				i := random.IntN(count)
				name := fmt.Sprint(i)
				var err error
				switch worker {
				case 0:
					err = r.change(control.OpReload, name, "")
				case 1:
					err = errors.Join(r.change(control.OpRemove, name, ""), r.change(control.OpAdd, name, filepath.Join(r.folder, name)))
				default:
					var client *share.Client
					if client, err = share.AttachWith(r.Ctx, r.Dev, r.socket, share.WithModel(name)); err == nil {
						_, err = r.take(client, byte(i))
						err = errors.Join(err, client.Close())
					}
				}
				if err != nil && (worker == 1 || !errors.Is(err, share.ErrNotFound)) {
					t.Error(err)
				}
			}
		})
	}
	all.Wait()
	for i := range count {
		r.OK(r.change(control.OpRemove, fmt.Sprint(i), ""))
	}
	r.reaches("")
}
