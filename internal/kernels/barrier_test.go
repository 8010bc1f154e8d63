package kernels

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// Nothing waits between the kernels, so ranks get ahead of each other, and each sum reads the results of those before it.
func TestGridsOfManySizesInSuccession(t *testing.T) {
	const elem = dtype.Float32
	counts := slices.Repeat([]int{4, 5000, 1028, 33_000, 64, 12_000, 2052}, 3)
	for ranks := 2; ranks <= mostStreams; ranks++ {
		t.Run(fmt.Sprint(ranks, " ranks"), func(t *testing.T) {
			want := normalParts(elem, ranks, slices.Max(counts))
			got := onKernelAndTwin(t, func(f *fixture) results {
				m := f.team(together, ranks)
				x := m.share("x", 0, want...)
				var steps []step
				for i, count := range counts {
					if steps = append(steps, m.sum(elem, i%2 == 0 && count < 5000, x, count, MostBlocks)); i%3 == 0 {
						steps = append(steps, m.meet)
					}
				}
				m.run(steps...)
				for rank, areas := 0, m.readAreas(); rank < ranks; rank++ {
					if tickets := *areas.tickets(rank); tickets != uint64(len(steps))*MostBlocks {
						t.Errorf("%v: rank %d took %d tickets in %d kernels", f, rank, tickets, len(steps))
					}
				}
				return m.results()
			})
			for _, count := range counts {
				var heads [][]byte
				for _, part := range want {
					heads = append(heads, part[:4*count])
				}
				sum := sumOf(elem, heads...)
				for _, head := range heads {
					copy(head, sum)
				}
			}
			for rank := range ranks {
				expect(t, fmt.Sprint("rank ", rank), got["x"][rank], want[rank])
			}
		})
	}
}

func (m *team) meet(_ int, b Barrier) Call { return m.Barrier(m.ranks, b) }

// guarded is a kernel with a barrier, on memory that it would change.
type guarded struct {
	name    string
	prepare func(m *team) step
}

const guardedCount = 4096

func (m *team) someInput() Blocks {
	return m.share("x", 0, normalParts(dtype.BFloat16, m.ranks, guardedCount)...)
}

var (
	guardedWork = []guarded{
		{"one-shot sum", func(m *team) step { return m.sum(dtype.BFloat16, true, m.someInput(), guardedCount, 2) }},
		{"two-shot sum", func(m *team) step { return m.sum(dtype.BFloat16, false, m.someInput(), guardedCount, 2) }},
		{"spread", func(m *team) step {
			x := m.someInput()
			return func(rank int, b Barrier) Call { return m.Spread(driver.Line(3, 64), x.At(rank*100), 100, rank, 1, b) }
		}},
		{"one-shot norm", normCase{elem: dtype.Float16, out: dtype.Float16, hidden: 264, tokens: 2, blocks: 3, oneShot: true}.prepare},
		{"two-shot norm", normCase{elem: dtype.BFloat16, out: dtype.Float4E2M1, hidden: 8208, tokens: 2, blocks: 2, residual: inPlace}.prepare},
	}
	allGuarded = append([]guarded{{"barrier", func(m *team) step { return m.meet }}}, guardedWork...)
)

// forKernels gives a test the memory as it was before the kernel, and compares what the test leaves there.
func forKernels(t *testing.T, list []guarded, s schedule, ranks int, test func(m *team, kernel step, before results)) {
	for _, g := range list {
		t.Run(fmt.Sprintf("%s,%d ranks", g.name, ranks), func(t *testing.T) {
			onKernelAndTwin(t, func(f *fixture) results {
				m := f.team(s, ranks)
				kernel := g.prepare(m)
				test(m, kernel, m.results())
				return m.results()
			})
		})
	}
}

func (m *team) expectUnchanged(before results) {
	m.t.Helper()
	after := m.results()
	for name, blocks := range before {
		expect(m.t, fmt.Sprintf("%v: %s has changed", m.fixture, name), bytes.Join(after[name], nil), bytes.Join(blocks, nil))
	}
}

func TestKernelsWaitForALateRank(t *testing.T) {
	forKernels(t, allGuarded, together, 3, func(m *team, kernel step, before results) {
		m.queue(0, kernel(0, m.barrierOf(0)))
		m.queue(1, kernel(1, m.barrierOf(1)))
		m.expectWaiting(2)
		m.expectUnchanged(before)
		m.queue(2, kernel(2, m.barrierOf(2)))
		m.finish(3)
	})
}

// The absent rank has left the flags of earlier epochs.
func TestAlarmEndsAWaitToEnter(t *testing.T) {
	forKernels(t, allGuarded, together, 2, func(m *team, kernel step, before results) {
		areas := m.blankAreas()
		*areas.tickets(0) = 2 * MostBlocks
		areas.enter(0, 1, 1, someDigest)
		areas.enter(0, 1, 2, someDigest)
		m.endByAlarm(areas, kernel)
		m.expectUnchanged(before)
	})
}

func TestAlarmEndsAWaitToLeave(t *testing.T) {
	forKernels(t, guardedWork, together, 2, func(m *team, kernel step, _ results) {
		areas := m.blankAreas()
		*areas.tickets(0) = MostBlocks
		areas.enter(0, 1, 2, someDigest)
		areas.leave(0, 1, 1, MostBlocks)
		m.endByAlarm(areas, kernel)
	})
}

func TestMismatchWithNowhereToReportWaitsForTheAlarm(t *testing.T) {
	forKernels(t, allGuarded, together, 2, func(m *team, kernel step, before results) {
		areas := m.blankAreas()
		areas.enter(0, 1, 1, someDigest+1)
		m.endByAlarm(areas, kernel)
		m.expectUnchanged(before)
	})
}

// endByAlarm runs rank 0 alone.
func (m *team) endByAlarm(areas areaImage, kernel step) {
	m.t.Helper()
	m.put(m.areas, areas.bytes())
	m.queue(0, kernel(0, m.barrierOf(0)))
	m.expectWaiting(1)
	m.raiseAlarm()
	m.finish(1)
}

// The odd rank has another kernel and grid too. Afterwards the ranks are still in step.
func TestEveryRankReportsAMismatch(t *testing.T) {
	for _, ranks := range []int{2, mostStreams} {
		forKernels(t, allGuarded, together, ranks, func(m *team, kernel step, before results) {
			reports := m.place(driver.GPU, make([]byte, ranks*wordSize))
			m.run(func(rank int, b Barrier) Call {
				if b.Report = reports + uintptr(rank*wordSize); rank != 1 {
					return kernel(rank, b)
				}
				b.Digest ^= 1 << (digestBits - 1)
				return m.Spread(driver.Line(5, warpSize), Blocks{Ranks: ranks}, 0, 0, 0, b)
			})
			expect(m.t, fmt.Sprintf("%v: the reports", m.fixture), m.get(reports, ranks*wordSize), bytes.Repeat([]byte{1, 0, 0, 0}, ranks))
			m.expectUnchanged(before)
			m.run(kernel)
		})
	}
}

// Only twins fault here, since a GPU would be lost to the other tests.
func TestFatalFailuresLoseTheDevice(t *testing.T) {
	fatal := func(entered bool, digest uint16) func(*team) Call {
		return func(m *team) Call {
			areas, b := m.blankAreas(), m.barrierOf(0)
			if entered {
				areas.enter(0, 1, 1, digest)
			}
			m.put(m.areas, areas.bytes())
			b.Fatal, b.Report = true, m.exact(wordSize)
			return m.sum(dtype.BFloat16, false, m.someInput(), guardedCount, 1)(0, b)
		}
	}
	for name, call := range map[string]func(*team) Call{
		"alarm at the entry": fatal(false, 0),
		"alarm at the exit":  fatal(true, someDigest),
		"mismatch":           fatal(true, someDigest+1),
		"word that is set":   func(m *team) Call { return m.TrapIfSet(m.alarm) },
	} {
		t.Run(name, func(t *testing.T) {
			d := openHost()
			defer d.close()
			d.run(t, Portable(), func(f *fixture) results {
				f.queue(0, call(f.team(inTurn, 2)))
				select {
				case <-d.Latch().Done():
				case <-time.After(d.patience):
				}
				must.Fail(t, d.Latch().Err(), driver.ErrDeviceLost)
				return nil
			})
		})
	}
}
