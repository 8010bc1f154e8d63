package driver

// Peer names a GPU to another. It is valid while that device is open.
type Peer struct {
	ID      int32
	Context uintptr
}

// Peers copies between two different GPUs without passing through host memory.
type Peers interface {
	AsPeer() Peer
	// EnablePeer lets this device reach what the peer's Alloc returns, or says why it cannot. It is never undone,
	// since other libraries of the process share the setting.
	EnablePeer(Peer) error
	// GrantPeer lets an enabled peer reach the mappings of this device that hold the bytes, until they are unmapped.
	// It may wait for unrelated work.
	GrantPeer(p Peer, addr uintptr, size int) error
	// CopyFromPeer queues a copy from an enabled peer's GPU memory to this device's.
	CopyFromPeer(s Stream, dst uintptr, p Peer, src uintptr, size int) error
}
