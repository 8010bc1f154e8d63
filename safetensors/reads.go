package safetensors

// ReadMethod is a way to read a file.
type ReadMethod string

// The methods.
const (
	// Buffered reads go through the system's page cache.
	Buffered ReadMethod = "buffered"
	// Direct reads bypass the page cache, and leave it as it was.
	Direct ReadMethod = "direct"
	// Ranges are read several at once, from something other than a file of the system's.
	Ranges ReadMethod = "ranges"
	// Sequential is one pass from the start of a file that cannot be read in parts.
	Sequential ReadMethod = "sequential"
)

// FileRead says how a load read a file. A file that was read in two ways has two.
type FileRead struct {
	// File is as in [Info].
	File   string     `json:"file"`
	Method ReadMethod `json:"method"`
	// Reason says why that method was used, for people to read. Its wording may change.
	Reason string `json:"reason"`
	// Bytes is how much the load took from the file, with the gaps that it read through.
	Bytes int64 `json:"bytes"`

	_ struct{}
}

// reading is the settings that concern how files are read.
type reading struct {
	requireDirect, forbidDirect bool
	report                      func([]FileRead)
}

// WithDirectIO requires or forbids reads that bypass the page cache. By default a load uses them where it wants much of
// a file, and most of that is not cached. If they are required and a file does not allow them, the error wraps
// [errors.ErrUnsupported].
func WithDirectIO(direct bool) LoadOption {
	return func(s *loadSettings) { s.requireDirect, s.forbidDirect = direct, !direct }
}

// WithReads has report called with how each file was read, just before a load returns with no error.
func WithReads(report func([]FileRead)) LoadOption {
	return func(s *loadSettings) { s.report = report }
}

func (m *Model) describeReads(routes []*route) []FileRead {
	reads := []FileRead{}
	for _, r := range routes {
		read := FileRead{File: m.store.name(r.shard.path), Method: r.method, Reason: r.reason, Bytes: r.bytes.Load()}
		if r.file != nil && r.file.RefusedStaging() {
			read.Reason += "; the system cannot read into this pinned memory, which costs one more copy"
		}
		if read.Bytes > 0 {
			reads = append(reads, read)
		}
	}
	return reads
}
