package prune

import "testing"

func TestPassesAreCheapAndKeepTheMapSmall(t *testing.T) {
	const added = 20_000
	for _, live := range []int{0, 1, 1000, added} {
		var schedule Schedule
		m, looks := map[int]bool{}, 0
		for i := range added {
			if schedule.Due(len(m)) {
				m = Map(&schedule, m, func(key int, _ bool) bool { looks++; return key >= live })
			}
			if m[i] = true; len(m) > live+live/4+1 {
				t.Fatalf("%d entries for %d live ones", len(m), live)
			}
		}
		if looks > 6*added || len(m) < live {
			t.Errorf("with %d live entries, %d looks left %d", live, looks, len(m))
		}
	}
}
