package kernels

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

// Counters is a row of 32-bit words, and the next count for them. Each kernel raises the tally by one, and the count is
// that plus Base. So a graph can replay the kernel, and two must not use a tally at once.
type Counters struct {
	Tally uintptr
	Base  uint32
	First uintptr
	// Pitch is the bytes from one of the Words to the next. The one at index Skipped, if any, is left out.
	Pitch, Words, Skipped int
}

const counterParams = 6

// Post stores the count in each word.
func (c *Collectives) Post(row Counters) Call { return row.call(c.post) }

// Await spins until each word has reached the count, or the word at alarm is not 0.
func (c *Collectives) Await(row Counters, alarm uintptr) Call {
	call := row.call(c.await)
	call.add(uint64(alarm))
	return call
}

// TrapIfSet loses the device if a 32-bit word is not 0.
func (c *Collectives) TrapIfSet(word uintptr) Call {
	call := Call{Kernel: c.trap, Shape: driver.Line(1, 1)}
	call.add(uint64(word))
	return call
}

func (row Counters) call(k *Kernel) Call {
	call := Call{Kernel: k, Shape: driver.Line(1, warpSize)}
	call.add(uint64(row.Tally), uint64(row.Base), uint64(row.First), uint64(row.Pitch), uint64(row.Words), uint64(row.Skipped))
	return call
}

func visitCounters(args *driver.Args, visit func(word *shm.Counter, count uint32)) {
	r := argReader{args: args}
	row := Counters{r.addr(), uint32(r.word()), r.addr(), r.int(), r.int(), r.int()}
	tally := shm.CounterAt(row.Tally)
	tally.Store(tally.Load() + 1)
	for i := range row.Words {
		if i != row.Skipped {
			visit(shm.CounterAt(row.First+uintptr(i*row.Pitch)), row.Base+tally.Load())
		}
	}
}

func postTwin(args *driver.Args) { visitCounters(args, (*shm.Counter).Store) }

func awaitTwin(args *driver.Args) {
	alarm := shm.CounterAt(uintptr(args.Word(counterParams)))
	visitCounters(args, func(word *shm.Counter, count uint32) { word.Await(count, func() bool { return alarm.Load() != 0 }) })
}

func trapTwin(args *driver.Args) {
	if shm.CounterAt(uintptr(args.Word(0))).Load() != 0 {
		trap()
	}
}
