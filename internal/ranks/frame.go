package ranks

type frameKind uint8

const (
	frameGreeting frameKind = iota + 1
	frameMessage
	frameFailure
	frameGoodbye
	frameBeat
)

// MaxDescriptors is the most that a rank passes in one call.
const MaxDescriptors = 64

// frame is what goes over a link in one piece.
type frame struct {
	kind  frameKind
	topic string
	body  []byte
	fds   []int
	// dropped means that descriptors were sent for which this process had no room.
	dropped bool
}
