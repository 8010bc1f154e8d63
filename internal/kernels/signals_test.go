package kernels

import (
	"encoding/binary"
	"fmt"
	"math"
	"testing"
)

// The second count of the last row wraps round to 0.
var counterRows = []Counters{
	{Pitch: 4, Words: 1, Skipped: -1},
	{Pitch: 64, Words: 5, Skipped: 2, Base: math.MaxInt32 - 1},
	{Pitch: 12, Words: 70, Skipped: 69, Base: math.MaxUint32 - 1},
}

// image has every word at Base plus count, but the skipped one at Base.
func (row Counters) image(count uint32) []byte {
	data := filled((row.Words-1)*row.Pitch + wordSize)
	for i := range row.Words {
		if binary.LittleEndian.PutUint32(data[i*row.Pitch:], row.Base); i != row.Skipped {
			binary.LittleEndian.PutUint32(data[i*row.Pitch:], row.Base+count)
		}
	}
	return data
}

// forRows checks that a test has posted a row twice, and awaited it as often as it says.
func forRows(t *testing.T, s schedule, awaits byte, test func(m *team, posted, awaited Counters)) {
	for _, row := range counterRows {
		t.Run(fmt.Sprint(row.Words, " words"), func(t *testing.T) {
			got := onKernelAndTwin(t, func(f *fixture) results {
				m, posted := f.team(s, 1), row
				posted.First = m.share("row", 0, row.image(0)).Start
				awaited := posted
				posted.Tally, awaited.Tally = m.share("posts", 0, make([]byte, wordSize)).Start, m.share("awaits", 0, make([]byte, wordSize)).Start
				test(m, posted, awaited)
				return m.results()
			})
			expect(t, "the row", got["row"][0], row.image(2))
			expect(t, "the tallies", append(got["posts"][0], got["awaits"][0]...), []byte{2, 0, 0, 0, awaits, 0, 0, 0})
		})
	}
}

func TestAwaitEndsAtItsPostOrTheAlarm(t *testing.T) {
	forRows(t, together, 3, func(m *team, posted, awaited Counters) {
		for range 2 {
			m.queue(0, m.Await(awaited, m.alarm))
			m.expectWaiting(1)
			m.queue(1, m.Post(posted))
			m.finish(2)
		}
		m.queue(0, m.Await(awaited, m.alarm))
		m.expectWaiting(1)
		m.raiseAlarm()
		m.finish(1)
	})
}

func TestAwaitTakesALaterCount(t *testing.T) {
	forRows(t, together, 1, func(m *team, posted, awaited Counters) {
		m.call(m.Post(posted))
		m.call(m.Post(posted))
		m.queue(0, m.Await(awaited, m.alarm))
		m.finish(1)
	})
}
