package kernels

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// schedule is how the ranks' kernels run.
type schedule string

const (
	// together gives each rank a stream.
	together schedule = "together"
	// unguarded runs one rank at a time, with no barrier.
	unguarded schedule = "unguarded"
	// inTurn runs one rank at a time, with the others' flags written beforehand. Memory ends where the data does, and
	// what lies between the blocks is never written.
	inTurn schedule = "inTurn"
)

const (
	wordSize   = 4
	filler     = 0xa5
	someDigest = 0xfedc
)

// team is ranks that share a device.
type team struct {
	*fixture
	*Collectives
	schedule schedule
	ranks    int
	areas    uintptr
	alarm    uintptr
	buffers  []buffer
}

// buffer is size bytes in each of some blocks.
type buffer struct {
	Blocks
	name string
	size int
}

// step is a rank's kernel.
type step func(rank int, b Barrier) Call

func (f *fixture) team(s schedule, ranks int) *team {
	m := &team{fixture: f, Collectives: f.collectives(), schedule: s, ranks: ranks, alarm: f.alarm}
	m.areas = f.place(driver.GPU, m.blankAreas().bytes())
	if s == inTurn { // No wait could end, so the alarm is raised already, and where a sanitizer sees it written.
		m.alarm = f.place(driver.GPU, filled(wordSize))
	}
	return m
}

func filled(size int) []byte { return bytes.Repeat([]byte{filler}, size) }

// share gives each part a block, skew bytes past a multiple of VectorSize. The blocks will be among the results.
func (m *team) share(name string, skew int, parts ...[]byte) Blocks {
	const gap = 64
	size := len(parts[0])
	b := Blocks{Stride: bytesize.RoundUp(size, VectorSize) + gap, Ranks: len(parts)}
	if m.schedule == inTurn {
		b.Start = m.exact(skew+(b.Ranks-1)*b.Stride+size) + uintptr(skew)
		for rank, part := range parts {
			m.put(b.of(rank), part)
		}
	} else {
		image := filled(gap + skew + b.Ranks*b.Stride)
		for rank, part := range parts {
			copy(image[gap+skew+rank*b.Stride:], part)
		}
		b.Start = m.place(driver.GPU, image) + uintptr(gap+skew)
	}
	m.buffers = append(m.buffers, buffer{b, name, size})
	return b
}

// shareCopies is share with the same bytes for every rank.
func (m *team) shareCopies(name string, data []byte) Blocks {
	return m.share(name, 0, slices.Repeat([][]byte{data}, m.ranks)...)
}

func (b Blocks) of(rank int) uintptr { return b.Start + uintptr(rank*b.Stride) }

// results also checks that the bytes around the blocks are as they were.
func (m *team) results() results {
	all := results{}
	for _, b := range m.buffers {
		if m.schedule == inTurn {
			for rank := range b.Ranks {
				all[b.name] = append(all[b.name], m.get(b.of(rank), b.size))
			}
			continue
		}
		image := m.get(b.Start-VectorSize, VectorSize+b.Ranks*b.Stride)
		expect(m.t, fmt.Sprintf("%v: before %s", m.fixture, b.name), image[:VectorSize], filled(VectorSize))
		for block := range slices.Chunk(image[VectorSize:], b.Stride) {
			all[b.name] = append(all[b.name], block[:b.size])
			expect(m.t, fmt.Sprintf("%v: after a block of %s", m.fixture, b.name), block[b.size:], filled(b.Stride-b.size))
		}
	}
	return all
}

// mostBlocks lets all the ranks' blocks be on a GPU at once. No result depends on the grid.
func (m *team) mostBlocks(wanted int) int {
	if room := m.Info().Multiprocessors; room > 0 && m.schedule == together {
		return max(1, min(wanted, room/m.ranks))
	}
	return wanted
}

func (m *team) barrierOf(rank int) Barrier {
	return Barrier{Area: m.areas, Stride: AreaSize(m.ranks), Rank: rank, Alarm: m.alarm, Digest: someDigest}
}

// run queues each step for all ranks before the next, so streams that share a hardware queue cannot block each other.
func (m *team) run(steps ...step) {
	for _, s := range steps {
		for rank := range m.ranks {
			switch m.schedule {
			case together:
				m.queue(rank, s(rank, m.barrierOf(rank)))
			case unguarded:
				m.call(s(rank, Barrier{}))
			case inTurn:
				m.takeTurn(rank, s)
			}
		}
	}
	if m.schedule == together && !m.finish(m.ranks) {
		areas := m.readAreas()
		m.t.Logf("rank 0 has %d tickets, the entry flags %x and the exit flags %x for block 0",
			*areas.tickets(0), areas.words[entriesOffset/flagSize:][:2*m.ranks], areas.words[entriesOffset/flagSize+2*m.ranks:][:m.ranks])
	}
}

// takeTurn checks the flags that a kernel posts. Its peers are already in their next kernel, and the epoch needs 33 bits.
func (m *team) takeTurn(rank int, s step) {
	epoch, areas := 1<<32+uint64(rank), m.blankAreas()
	*areas.tickets(rank) = (epoch - 1) * MostBlocks
	for peer := range m.ranks {
		areas.enter(rank, peer, epoch, someDigest)
		areas.enter(rank, peer, epoch+1, ^uint16(someDigest))
		areas.leave(rank, peer, epoch, MostBlocks)
	}
	m.put(m.areas, areas.bytes())
	call := s(rank, m.barrierOf(rank))
	m.call(call)

	blocks := call.Shape.Grid[0]
	if call.Kernel == m.barrier {
		blocks = 0
	} else if m.Info().CPUStreams {
		blocks = 1
	}
	*areas.tickets(rank) += MostBlocks
	for peer := range m.ranks {
		areas.enter(peer, rank, epoch, someDigest)
		areas.leave(peer, rank, epoch, blocks)
	}
	expect(m.t, fmt.Sprintf("%v: the areas after rank %d", m.fixture, rank), m.readAreas().bytes(), areas.bytes())
}

// areaImage is a copy of all the ranks' areas.
type areaImage struct {
	ranks int
	words []uint64
}

func (m *team) blankAreas() areaImage {
	return areaImage{m.ranks, make([]uint64, m.ranks*AreaSize(m.ranks)/flagSize)}
}

func (m *team) readAreas() areaImage {
	return areaImage{m.ranks, elementsOf[uint64](m.get(m.areas, m.ranks*AreaSize(m.ranks)))}
}

func (a areaImage) bytes() []byte {
	data, _ := binary.Append(nil, binary.LittleEndian, a.words) // It takes any slice of integers.
	return data
}

func (a areaImage) tickets(owner int) *uint64 { return &a.words[owner*AreaSize(a.ranks)/flagSize] }

func (a areaImage) post(owner, writer, row int, flag uint64) {
	if owner != writer {
		a.words[(owner*AreaSize(a.ranks)+entriesOffset)/flagSize+row*a.ranks+writer] = flag
	}
}

func (a areaImage) enter(owner, writer int, epoch uint64, digest uint16) {
	a.post(owner, writer, int(epoch%2), epoch<<digestBits|uint64(digest))
}

func (a areaImage) leave(owner, writer int, epoch uint64, blocks int) {
	for block := range blocks {
		a.post(owner, writer, 2+block, epoch)
	}
}
