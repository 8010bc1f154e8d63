// Package pool is the stream-ordered pool. Its size follows the bytes that are live at once, however many streams take
// turns.
//
// # Glossary
//
//   - A region is a run of addresses that the pool owns. In a paged pool it is a reservation into which pages are mapped
//     on demand. In a chunked pool it is one piece of memory from a Source.
//   - The shared arena has all the regions, in a heap for each class. Small and large blocks are kept apart, so that a
//     small block that lives long does not split the space of large ones. Large blocks come straight from there.
//   - A hazard is a range of a free block of the shared arena that one stream may still be touching. That stream can take
//     the range at once, because it runs in order. Others can once the hazard's mark is reached.
//   - A stream's arena is its private cache, mostly of small blocks. It holds leases: blocks of the shared arena, which
//     it divides further. A free block there has a stamp, the stream's ticket at which its last user was done with it.
//   - A graph arena holds leases too, but keeps them for as long as its graphs can be launched.
//   - A piece is a block that has been handed out.
//   - A slot is the place for one page in a region. A wide page fills several. A page that has moved stays mapped at its
//     old slot too, which is then stale.
//   - A span is a region of one buffer, in no heap, that is mapped as far as the buffer has grown.
//
// # To allocate
//
//  1. Arena.Take or Arena.TakeShared finds the best fit, and takes it if memory is behind it and no other stream's hazard
//     is in the way. That is all that a warm pool does.
//  2. Otherwise Pool.Alloc asks about the stream in the way. If that is still busy, it takes the tightest gap between
//     the hazards. Where those are too many to search, one is leased to its stream, so that no later request meets it.
//  3. It takes back the pending frees that have finished, and then the finished blocks of other streams' arenas.
//  4. It grows: a paged pool maps pages behind the best fit, and a chunked one adds a chunk. At a limit, on a full
//     device, and now and then in a crowded pool, idle pages move there instead, or idle chunks are given back.
//  5. Failing that, it takes back all that the arenas have free, and tries again in every class.
//  6. It returns a Shortage, which says what to wait for. The pool itself never waits for a stream.
//
// While there is room to grow, steps 2 and 3 ask about a bounded number of streams.
//
// # To free
//
//  1. A piece that only its own stream used goes straight back through Arena.Put, with a stamp or a hazard.
//  2. One that other streams used is pending in its arena until their marks are reached.
//
// # Locks
//
// They nest as Pool.mu, one other arena's Mu, and the shared arena's Mu. No driver call is made under an Arena.Mu, and
// no fence or Source call under any of them.
package pool
