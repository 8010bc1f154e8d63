package trace

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/format/pickle"
)

// A snapshot is what torch.cuda.memory._dump_snapshot writes: the blocks as they were at the end, and for each device
// the latest part of the history that led there.
type snapshot struct {
	*pickle.Data
	histories []pickle.Value
	blocks    map[int][]activeBlock // by device
	stacks    *stackReader
}

// An activeBlock was allocated, or waiting to be freed, when the snapshot was made.
type activeBlock struct {
	address, stream uint64
	size            int
	pending         bool // freed, but waiting for another stream
	frames          pickle.Value
}

func readSnapshot(content *bufio.Reader, most limits, settings readSettings) (*Trace, error) {
	data, err := pickle.Decode(content, most.pickle)
	if err != nil {
		return nil, err
	}
	// Reading to the end also checks gzip's sum.
	if _, err := content.ReadByte(); err == nil {
		return nil, errors.New("there is more after the end of the pickle; a file holds one snapshot")
	} else if !errors.Is(err, io.EOF) {
		return nil, err
	}
	segments, histories := data.Get(data.Root, "segments"), data.Get(data.Root, "device_traces")
	if data.Root.IsList() { // as torch.cuda.memory_snapshot returns
		segments = data.Root
	}
	if !segments.IsList() && !histories.IsList() {
		return nil, errors.New(`the pickle is not a PyTorch memory snapshot: it has no list of "segments" or "device_traces"`)
	}
	s := &snapshot{Data: data, histories: data.Items(histories), blocks: map[int][]activeBlock{}, stacks: newStackReader(data, most.frames)}
	if err := s.readSegments(data.Items(segments)); err != nil {
		return nil, err
	}
	t := &Trace{Format: "pytorch"}
	device, err := s.chooseDevice(t, settings)
	if err != nil {
		return nil, err
	}
	if err := s.readDevice(t, device); err != nil {
		return nil, err
	}
	if s.stacks.framesLeft < 0 {
		return nil, fmt.Errorf("the snapshot's distinct stacks have more than the limit of %d frames; record it with stacks=\"python\"", most.frames)
	}
	return t, nil
}

func (s *snapshot) readSegments(segments []pickle.Value) error {
	walked := map[pickle.Value]bool{} // a list that many segments shared would multiply the work
	for i, segment := range segments {
		f := fields{Data: s.Data, dict: segment}
		device, address, stream := f.optionalSize("device"), f.number("address"), f.optional("stream")
		list := s.Get(segment, "blocks")
		switch {
		case f.err != nil:
			return fmt.Errorf("segments[%d]: %w", i, f.err)
		case !list.IsList():
			return fmt.Errorf(`segments[%d]: "blocks" is missing or is not a list`, i)
		case len(s.Items(list)) == 0:
			continue
		case walked[list]:
			return fmt.Errorf("segments[%d] has the same blocks as an earlier segment", i)
		}
		walked[list] = true
		for j, item := range s.Items(list) {
			f := fields{Data: s.Data, dict: item}
			size := f.size("size")
			address = cmp.Or(f.optional("address"), address) // older snapshots leave it to be added up
			block := activeBlock{address: address, stream: stream, size: cmp.Or(f.optionalSize("requested_size"), size), frames: s.Get(item, "frames")}
			address += uint64(size)
			switch state := f.text("state"); state {
			case "active_pending_free", "active_awaiting_free":
				block.pending = true
				fallthrough
			case "active_allocated":
				s.blocks[device] = append(s.blocks[device], block)
			case "inactive":
			default:
				f.fail("state %.40q is not one that PyTorch writes", state)
			}
			if f.err != nil {
				return fmt.Errorf("segments[%d].blocks[%d]: %w", i, j, f.err)
			}
		}
	}
	return nil
}

func (s *snapshot) history(device int) []pickle.Value {
	if device >= len(s.histories) {
		return nil
	}
	return s.Items(s.histories[device])
}

func (s *snapshot) chooseDevice(t *Trace, settings readSettings) (int, error) {
	devices := slices.Collect(maps.Keys(s.blocks))
	for device, history := range s.histories {
		if !history.IsList() {
			return 0, fmt.Errorf("device_traces[%d] is not a list", device)
		}
		if len(s.Items(history)) > 0 && s.blocks[device] == nil {
			devices = append(devices, device)
		}
		if len(devices) > mostDevices {
			break
		}
	}
	if len(devices) > mostDevices {
		return 0, fmt.Errorf("the snapshot has more than the limit of %d devices", mostDevices)
	}
	slices.Sort(devices)
	switch {
	case settings.device != nil && !slices.Contains(devices, *settings.device):
		return 0, fmt.Errorf("the snapshot has nothing on device %d; it has devices %v", *settings.device, devices)
	case settings.device != nil:
		return *settings.device, nil
	case len(devices) == 0:
		return 0, nil
	}
	busiest := slices.MaxFunc(devices, func(a, b int) int {
		return cmp.Or(cmp.Compare(len(s.history(a)), len(s.history(b))), cmp.Compare(len(s.blocks[a]), len(s.blocks[b])))
	})
	if len(devices) > 1 {
		t.notef("The snapshot has devices %v. This is device %d, the busiest; the others are left out.", devices, busiest)
	}
	return busiest, nil
}

// fields reads a dictionary, and keeps the first error.
type fields struct {
	*pickle.Data
	dict pickle.Value
	err  error
}

func (f *fields) fail(format string, args ...any) {
	switch {
	case f.err != nil:
	case !f.dict.IsDict():
		f.err = errors.New("it is not a dictionary")
	default:
		f.err = fmt.Errorf(format, args...)
	}
}

func (f *fields) text(key string) string {
	text := f.Text(f.Get(f.dict, key))
	if text == "" {
		f.fail("%q is missing or is not a string", key)
	}
	return text
}

func (f *fields) number(key string) uint64 {
	n, ok := f.Int(f.Get(f.dict, key))
	if !ok {
		f.fail("%q is missing or is not a 64-bit integer", key)
	}
	return n
}

func (f *fields) size(key string) int {
	n := f.number(key)
	if n > math.MaxInt {
		f.fail("%q is negative or too large", key)
		return 0
	}
	return int(n)
}

func (f *fields) optional(key string) uint64 {
	if f.Get(f.dict, key) == 0 {
		return 0
	}
	return f.number(key)
}

func (f *fields) optionalSize(key string) int {
	if f.Get(f.dict, key) == 0 {
		return 0
	}
	return f.size(key)
}
