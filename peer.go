package gpumem

import "github.com/gpumem/gpumem/internal/ops"

// CopyFromPeer queues a copy of src, which has the same length and may belong to another device. The buffers are of
// any kinds; s is a stream of b's device, and srcStream one of src's.
//
// The copy is in the order of both streams: it follows their earlier work, and their later work follows it. Either
// side may be freed or closed as soon as the call returns. See [Device.PeerPath] for how the bytes travel.
func (b Buffer) CopyFromPeer(s *Stream, src Buffer, srcStream *Stream) error {
	return fail("copy between devices", ops.CopyFromPeer(b.core(), s.core(), src.core(), srcStream.core()))
}

// PeerPath is how [Buffer.CopyFromPeer] moves GPU memory from one device to another.
type PeerPath struct {
	// Direct is false if the bytes are staged in pinned host memory. Where it is true, a copy from pages that the
	// driver will not open to the other GPU is still staged, and logs a warning.
	Direct bool
	// Reason says why that way was taken, for people to read.
	Reason string

	_ [0]func()
}

// PeerPath reports how copies from src reach d. For two GPUs, the first call or copy enables peer access and proves
// it with a small copy, which may wait for the work on both. Peer access has not yet run on real hardware.
func (d *Device) PeerPath(src *Device) (PeerPath, error) {
	path, err := ops.FindPeerPath(d.core(), src.core())
	return PeerPath{Direct: path.Direct, Reason: path.Reason}, fail("find the path between devices", err)
}
