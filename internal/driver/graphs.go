package driver

// Graph is recorded work that is ready to launch.
type Graph uintptr

// Graphs records work and replays it. A capturing stream takes Copy, CopyRows, Fill and Launch, and answers
// Capturing. Any other call that names it may spoil the capture.
type Graphs interface {
	// BeginCapture starts a capture that restricts no other thread. The caller stays on its thread until EndCapture.
	// A default stream cannot capture.
	BeginCapture(Stream) error
	// EndCapture ends the capture even when it fails.
	EndCapture(Stream) (Graph, error)
	// LaunchGraph queues the work after that on s, and after the graph's earlier launches. Its addresses must be
	// mapped, though not to the same pages as before. No two calls may name one graph at once.
	LaunchGraph(g Graph, s Stream) error
	// DestroyGraph returns at once. Queued launches still run.
	DestroyGraph(Graph) error
}
