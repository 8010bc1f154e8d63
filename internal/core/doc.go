// Package core holds what shares the allocator's locks: buffer handles, allocators, streams, waiting, sleep and
// capture. Package ops queues work through it. The root package's handle types are defined from these, so a feature
// package converts one to reach what users cannot: (*core.Stream)(s), core.Handle(b).Buffer().
//
// Errors from here name their cause. The package that a user called puts "gpumem: <operation>" in front.
//
// # Glossary
//
//   - A [Buffer] is a handle: a pointer to an entry, the entry's generation, an offset and a length. An owner can be
//     freed, and a view cannot. Free raises the generation, which makes every handle to the entry stale.
//   - An entry is one owner's share of some memory. The base entry is the one that was allocated, and has the memory
//     and the list of streams that used it. Retain makes more entries, which point at the base.
//   - An entry is plain while it is a block of its own shard's arena, with one owner, used on one stream.
//   - A [Ref] keeps a base's memory in place while one call queues work on it. A hold does so for longer, for a user, an
//     export or a graph. Retained owners and holds are the base's keepers.
//   - A shard is one stream's part of one allocator: an arena of free blocks, entries and counters, under one spin lock.
//     The shared shard belongs to no stream. It has the pool's large blocks, and the memory that is not reused in stream
//     order. A graph shard has the temporaries of one [GraphPool], and an orphan is one whose stream or graphs have closed.
//     A shard is active while it may have buffers.
//   - A branch is one stream's part of a capture. A temporary is memory that was allocated on one.
//   - A use's reach says how much of the stream's later work may touch the memory: none, its kernels, its Go functions, or all.
//   - A strategy is where an allocator's memory comes from: our pool, the driver's pool, or a call for each buffer.
//   - A mark is a moment in a stream (see package timeline). Memory is freed together with the marks that cover its
//     work, and is pending until they are reached.
//   - A shortage is a strategy's answer when memory is all that a request lacks. Its forecast says what to wait for.
//   - Freed memory is retired while another process, which never released it, has a [Claim] on it.
//   - A shared budget is a member's part of one that a [Keeper] in another process has. Its allocators reserve only what is
//     granted. A [Want] is a request's place in the keeper's queue. Between turns the allocators may rest, which is to sleep.
//   - A gate counts the calls under way on a device or an allocator, so that Close can wait for them.
//   - An [Observer] is told of allocations and frees. It is how every diagnostic attaches.
//
// # An allocation
//
//  1. [Allocator.AllocWarm] finds the stream's shard, takes a block from its arena or from the shared one, and starts
//     a plain entry, all under that one arena's lock. Nearly every allocation ends here.
//  2. Otherwise [Alloc] enters the allocator's gate, checks the request, makes the shard if need be, and lets observers
//     refuse.
//  3. The strategy tries once, without waiting for any stream. Before that, a large request that has outgrown the chunks
//     which its own stream is still using waits a moment for them.
//  4. After a shortage a retrier takes idle memory from other allocators, waits for pending memory, asks the keeper, and
//     calls the user's evictor. Then it fails or, for AllocWait, waits for a free.
//  5. The shard starts an entry for the memory, and observers see it.
//
// # A use
//
// [Buffer.Acquire] checks the handle, takes a ref and notes the stream in the base. If the stream is not the allocating
// one, it is made to wait for the memory's previous owner. During a capture the graph becomes a keeper instead, and
// notes the stream of each launch. [Ref.Release] notes the stream's ticket as that of the last use.
//
// # A free
//
//  1. [Buffer.Free] of a plain entry with no refs puts the block back in the arena, under the shard's lock. Only its
//     stream can take it at once, and others when the ticket of its last use is reached.
//  2. Any other entry is marked as freed. Its base is released when the last owner, keeper and ref has gone.
//  3. The release takes the mark of the last use on each stream, tells the observers, and gives memory and marks
//     to the strategy. The entry is then ready for reuse.
//  4. Waiters for memory are woken, if there are any.
//
// # Locks
//
// A goroutine takes locks in this order, and two of a kind only where that is stated. Package lockrank has the order as
// types, and checks it in a build with the tag gpumem_invariants.
//
//  1. Device.closing, then Allocator.closing and deferred.oneCall. Users' code may run under these three and no other,
//     so the last two can nest, from one allocator to another that it draws on.
//  2. observers.changing
//  3. Stream.mu
//  4. Graph.driverCall, GraphPool.mu, Graph.mu, in that order
//  5. the pool's Pool.mu
//  6. the timeline's fenceLock, and then its use, which keeps the stream's handle valid
//  7. Event.mu, driverPool.accounting, shareable.mu, deferred.mu, Budget.mu, Allocator.mu, Device.mu, in that order
//  8. a shard's spin lock, and then the shared shard's. No driver call is made under them, and nothing waits for a stream.
//  9. the pool's spansMu, the timeline's engines.mu and mu, its cache of events, and the signal that wakes waiters
//
// These locks have no rank, because nothing ranked is taken under them: a backlog's, launchOrder.mu, the race checker's, those of an
// observer's See, and those of package ops' modules, which Graph.mu reaches through [Resident].
//
// A grant is asked for under Pool.mu too. The keeper answers at once, and what reads its answer takes no lock before Budget.mu.
//
// Event.queueing and launchOrder.turn are held across whole calls, and come before all but the first three. The timeline's
// engines.beginning comes before them all.
//
// Wait queues are held across whole waits and come before all of these: an allocator's before a budget's, and then
// the one for Sleep and Wake.
package core
