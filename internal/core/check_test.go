package core

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/invariants"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestChecksFindPlantedFaults(t *testing.T) {
	for want, plant := range map[string]func(sh *shard, plain, retained *entry){
		"in the unused list twice, or while it is live": func(sh *shard, e, _ *entry) { sh.unused = append(sh.unused, e) },
		"bytes are counted as rounding":                 func(sh *shard, _, _ *entry) { sh.rounding++ },
		"bytes are counted as in use":                   func(sh *shard, _, _ *entry) { sh.inUse++ },
		"buffers are counted as live":                   func(sh *shard, _, _ *entry) { sh.frees++ },
		"released more often than acquired":             func(_ *shard, e, _ *entry) { e.refs-- },
		"is not active":                                 func(sh *shard, _, _ *entry) { sh.active.Store(false) },
		"kept by nothing":                               func(_ *shard, e, _ *entry) { e.live = false },
		"counts 2 keepers, and has 1":                   func(_ *shard, _, e *entry) { e.detail.keepers++ },
		"free or too short":                             func(_ *shard, e, _ *entry) { e.end += page },
		"points at a base that has been released":       func(sh *shard, _, e *entry) { e.live, sh.unused = false, append(sh.unused, e) },
	} {
		t.Run(want, func(t *testing.T) {
			d := openHost(t, 0)
			a, s := d.Default(driver.GPU), must.Get(d.NewStream(0))
			plain, retained := allocate(t, a, s, 1000), allocate(t, a, s, 1000)
			defer must.Get(retained.Retain()).Free()
			sh := plain.entry.shard
			must.Pass(t, sh.checkEntries())

			one, other, detail := *plain.entry, *retained.entry, *retained.entry.detail
			unused, inUse, rounding, frees := sh.unused, sh.inUse, sh.rounding, sh.frees
			plant(sh, plain.entry, retained.entry)
			err := sh.checkEntries()
			*plain.entry, *retained.entry, *retained.entry.detail = one, other, detail
			sh.unused, sh.inUse, sh.rounding, sh.frees = unused, inUse, rounding, frees
			sh.active.Store(true)
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestCheckedBuildPanicsAtTheNextCall(t *testing.T) {
	if !invariants.Enabled {
		t.Skip("needs the tag gpumem_invariants")
	}
	d := openHost(t, 0)
	b := allocate(t, d.Default(driver.GPU), must.Get(d.NewStream(0)), 1000)
	sh := b.entry.shard
	sh.inUse++
	defer func() {
		if text := fmt.Sprint(recover()); !strings.Contains(text, "broken invariant") {
			t.Fatalf("got %s", text)
		}
		sh.inUse--
		sh.Mu.Unlock()
	}()
	_ = b.Free()
}
