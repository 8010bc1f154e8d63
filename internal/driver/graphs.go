package driver

import "errors"

// Graph is recorded work that is ready to launch.
type Graph uintptr

// ErrUnjoined is EndCapture's answer when a branch has work that the origin does not follow.
var ErrUnjoined = errors.New("a stream that the capture forked to was not joined; before the capture ends, " +
	"have the capturing stream Wait for an event recorded after the last work of each forked stream")

// Graphs records work and replays it. A capturing stream takes Copy, CopyRows, Fill, Launch, Record and Wait, and
// answers Capturing. Any other call that names it may spoil the capture, which makes EndCapture fail.
//
// A capture begins on one stream, its origin, and spreads to others by events:
//
//   - Record on a capturing stream makes a captured event, which stands for that stream's captured work and all that it
//     follows. The event may be destroyed at any time, and a Record outside a capture makes it an ordinary one again.
//   - Wait for a captured event draws a stream that is not capturing into the capture, as a branch, until the origin's
//     EndCapture. The stream's earlier work is no part of the graph. A default stream cannot be drawn in.
//   - Wait between the streams of one capture adds a dependency. Nothing else orders branches at a launch.
//
// These are errors, and may spoil the captures that they involve:
//
//   - Wait on a capturing stream for any event but one of its own capture;
//   - Wait for a captured event whose capture has ended;
//   - EventDone, Await or Elapsed of a captured event, also after its capture has ended;
//   - EndCapture on a stream other than the origin.
type Graphs interface {
	// BeginCapture starts a capture that restricts no other thread. The caller stays on its thread until EndCapture.
	// A default stream cannot capture.
	BeginCapture(Stream) error
	// EndCapture ends the capture on all its streams, even when it fails. The origin must follow the work of every
	// branch, or the error is ErrUnjoined.
	// The memory of the work must be mapped during the call.
	EndCapture(Stream) (Graph, error)
	// AbandonCapture is EndCapture that makes no graph, and so does not look at the memory.
	AbandonCapture(Stream)
	// LaunchGraph queues the work after that on s, and after the graph's earlier launches. Later work on s
	// follows all its branches. Its addresses must be mapped, though not to the same pages as before. No two calls may
	// name one graph at once.
	LaunchGraph(g Graph, s Stream) error
	// DestroyGraph returns at once. Queued launches still run.
	DestroyGraph(Graph) error
}
