package main

import (
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func testRanks(t *testing.T, program string) {
	for name, statuses := range map[string][2]int{
		"collectives": {}, "bad_input": {}, "giving_up": {}, "exit_closes": {}, "exit_is_no_hang": {}, "bad_exit_fails": {0, 3},
		"norm_on_pool_memory": {},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for rank, got := range testdev.RunRanks(t, len(statuses), program, name) {
				if got.ExitCode != statuses[rank] {
					t.Errorf("rank %d: exit status %d\n%s", rank, got.ExitCode, got.Stderr)
				}
			}
		})
	}
}
