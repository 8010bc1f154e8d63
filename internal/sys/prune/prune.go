// Package prune drops the dead entries of a map at a cost that is constant for each entry added.
package prune

// Schedule says when a map has grown enough to be worth a pass. The zero value is ready, and has no lock of its own.
type Schedule struct {
	kept int // by the last pass
}

// Due reports whether a map of size entries has grown by more than a quarter since the last pass.
func (s *Schedule) Due(size int) bool { return size > s.kept+s.kept/4 }

// Map returns the entries of m that are not dead. It makes a new map, because one that was once large stays slow to walk.
func Map[K comparable, V any](s *Schedule, m map[K]V, dead func(K, V) bool) map[K]V {
	live := map[K]V{}
	for key, value := range m {
		if !dead(key, value) {
			live[key] = value
		}
	}
	s.kept = len(live)
	return live
}
