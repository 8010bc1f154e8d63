package pool

import "github.com/gpumem/gpumem/internal/mem/timeline"

// markSet has the latest mark of each stream, and in time forgets those that are reached.
type markSet struct {
	tickets map[*timeline.Timeline]uint64
	pruneAt int
}

func (s *markSet) add(m timeline.Mark) {
	if m.Known() {
		return
	}
	if len(s.tickets) >= s.pruneAt {
		s.prune()
	}
	s.tickets[m.Timeline] = max(s.tickets[m.Timeline], m.Ticket)
}

// prune leaves as much room as it keeps, so that its cost is spread over the next adds.
func (s *markSet) prune() {
	const leastRoom = 64
	kept := map[*timeline.Timeline]uint64{}
	for stream, ticket := range s.tickets {
		if stream.Done() < ticket {
			kept[stream] = ticket
		}
	}
	s.tickets, s.pruneAt = kept, 2*len(kept)+leastRoom
}
