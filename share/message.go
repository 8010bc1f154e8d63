package share

import (
	"errors"
	"io/fs"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// The protocol, as docs/protocol.md gives it.
const (
	version = 1

	maxFrame        = 16 * bytesize.MiB
	maxHello        = 64 * bytesize.KiB
	maxName         = 4096
	filesPerFrame   = 16
	tensorsPerFrame = 512 // fits maxFrame even if every byte of every name is escaped
	maxModelPath    = 16 * bytesize.KiB
	modelsPerFrame  = 64 // fits maxFrame likewise
	heartbeat       = 250 * time.Millisecond
	maxLeases       = 1 << 20
	maxChannels     = 64
	ioTimeout       = 10 * time.Second

	opHello   = "hello"
	opList    = "list"
	opTake    = "take"
	opRelease = "release"
	opChannel = "channel"
	opWatch   = "watch"

	codeDenied    = "denied"
	codeVersion   = "version"
	codeNotFound  = "not-found"
	codeUnknownOp = "unknown-op"
	codeNoRoom    = "no-room"
	codeFailed    = "failed"
)

type request struct {
	Op      string   `json:"op"`
	Version int      `json:"version,omitempty"`
	Name    string   `json:"name,omitempty"`
	Names   []string `json:"names,omitempty"`
	All     bool     `json:"all,omitempty"`
	Leases  []uint64 `json:"leases,omitempty"`

	Model      string `json:"model,omitempty"`
	Member     bool   `json:"member,omitempty"`
	Describe   bool   `json:"describe,omitempty"`
	Generation uint64 `json:"generation,omitempty"`
	Path       string `json:"path,omitempty"`

	Token     string `json:"token,omitempty"`
	Guarantee int    `json:"guarantee,omitempty"`
	Evicts    bool   `json:"evicts,omitempty"`
	Total     int    `json:"total,omitempty"`
}

// reply is one frame of an answer.
type reply struct {
	Error   *refusal     `json:"error,omitempty"`
	More    bool         `json:"more,omitempty"`
	Version int          `json:"version,omitempty"`
	Device  deviceID     `json:"device,omitzero"`
	Chunks  []chunkInfo  `json:"chunks,omitempty"`
	Tensors []tensorInfo `json:"tensors,omitempty"`
	Channel pageLayout   `json:"channel,omitzero"`

	Model  string          `json:"model,omitempty"`
	Status *control.Status `json:"status,omitempty"`
	description
}

// description is what a model has besides its tensors.
type description struct {
	Generation uint64            `json:"generation,omitempty"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	Config     []byte            `json:"config,omitempty"`
}

type deviceID struct {
	Backend string `json:"backend"`
	UUID    string `json:"uuid"`
}

type chunkInfo struct {
	ID       uint64 `json:"id"`
	Size     int    `json:"size"`
	Writable bool   `json:"writable,omitempty"`
}

type tensorInfo struct {
	Name     string `json:"name"`
	DType    string `json:"dtype"`
	Shape    []int  `json:"shape"`
	Size     int    `json:"size"`
	Writable bool   `json:"writable,omitempty"`
	Lease    uint64 `json:"lease,omitempty"`
	Chunk    uint64 `json:"chunk,omitempty"`
	Offset   int    `json:"offset,omitempty"`
}

// pageLayout is a channel's page as one side sees it.
type pageLayout struct {
	Size   int `json:"size"`
	Signal int `json:"signal"`
	Wait   int `json:"wait"`
}

func (l pageLayout) check() error {
	for _, offset := range [...]int{l.Signal, l.Wait} {
		if offset < 0 || offset >= l.Size || offset%4 != 0 || l.Size%4 != 0 {
			return errors.New("the owner put a counter outside the channel's page")
		}
	}
	return nil
}

// refusal is the owner's answer to a request that it did not carry out.
type refusal struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (r *refusal) Error() string { return r.Message }

func (r *refusal) Unwrap() error {
	switch r.Code {
	case codeDenied:
		return fs.ErrPermission
	case codeNotFound:
		return ErrNotFound
	case codeNoRoom:
		return gpumem.ErrOutOfMemory
	case codeVersion, codeUnknownOp:
		return errors.ErrUnsupported
	}
	return nil
}
