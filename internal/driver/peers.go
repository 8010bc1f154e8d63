package driver

// Peer names a GPU to another. It is valid while that device is open.
type Peer struct {
	ID      int32
	Context uintptr
}

// HiddenGPUAdvice explains CUDA's "invalid device ordinal" on importing another process's memory.
const HiddenGPUAdvice = "the memory is probably on a GPU that this process cannot see; let every process see all the GPUs that " +
	"it shares memory with (srun --gpus-per-node instead of --gpus-per-task, or the same CUDA_VISIBLE_DEVICES and container devices)"

// Backing is the allocation or the mapped page that holds an address of GPU memory.
type Backing struct {
	// Pooled means that it is from a pool of the driver's. Nothing else is then known.
	Pooled bool
	// Mapped means that it is a page, which another GPU reaches only after GrantPeer.
	Mapped bool
	// Exportable means that the page was created for other processes to import.
	Exportable bool
	End        uintptr
}

// Peers copies between two different GPUs without passing through host memory.
type Peers interface {
	AsPeer() Peer
	// EnablePeer lets this device reach what the peer's Alloc returns, or says why it cannot. It is never undone,
	// since other libraries of the process share the setting.
	EnablePeer(Peer) error
	// GrantPeer lets an enabled peer reach the mappings of this device that hold the bytes, until they are unmapped.
	// The peer gets no more rights than this device has. If the driver will not open such memory to it, the error
	// wraps errors.ErrUnsupported. It may wait for unrelated work.
	GrantPeer(p Peer, addr uintptr, size int) error
	// OpenToPeer is GrantPeer for every mapping of this device, now and from now on.
	OpenToPeer(Peer) error
	// BackingOf describes GPU memory of this device, whoever made it.
	BackingOf(addr uintptr) (Backing, error)
	// CopyFromPeer queues a copy from an enabled peer's GPU memory to this device's.
	CopyFromPeer(s Stream, dst uintptr, p Peer, src uintptr, size int) error
}
