package main

import (
	"fmt"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// The figures mean nothing here. The section checks its sums, and the stand-ins its calls.
func TestNCCLSectionOnTheStandIns(t *testing.T) {
	cuda := standin.New(t, standin.Config{GPUs: 2})
	t.Setenv("GPUMEM_NCCL", standin.NewNCCL(t, cuda, standin.NCCLConfig{AllowBlocking: true}).Path)
	testranks.Run(t, testranks.Config{Size: 2}, func(t *testing.T, r *testranks.Rank) {
		m := r.On(t, testdev.OpenNamed(t, fmt.Sprint("cuda:", r.Rank()), testdev.Options{Library: cuda.Path}))
		p := &pair{bench: &bench{options: options{Scale: 0.02, Peers: true}, dev: m.Dev}, ctx: m.Ctx, g: m.Group, s: m.S}
		must.Pass(t, p.timeNCCL())
		if len(p.rows) != 4 {
			t.Errorf("got %d rows", len(p.rows))
		}
		for _, row := range p.rows {
			if row.Ours == nil || row.Peer == nil {
				t.Errorf("a figure is missing: %+v", row)
			}
		}
	})
}
