package trace

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// A budget is the memory that reading and replaying a trace may hold at one time. Zero is no limit.
type budget int

// packedBudget leaves a quarter of 2 GiB to the garbage collector.
const packedBudget = 1536 * bytesize.MiB

// What things take from a budget, in bytes.
const (
	blockCost   = 512               // a live block: in the allocator, the verifier and a watcher
	streamCost  = 64 * bytesize.KiB // a stream, and its arena
	entryCost   = 48                // an entry in a map, or a Frame
	refusalCost = 64                // a Refusal, in the results of two replays
	stackCost   = 512               // a distinct stack, besides its frames
)

const overBudgetAdvice = "record a shorter run, or lift the limit (gpumem replay --unpacked, or Read without WithPacking)"

// check fails if bytes is too much. what says what takes most of them.
func (b budget) check(bytes int, what string) error {
	if b == 0 || bytes <= int(b) {
		return nil
	}
	return fmt.Errorf("the trace's %s need more than the limit of %s of memory; %s", what, bytesize.Format(int(b)), overBudgetAdvice)
}
