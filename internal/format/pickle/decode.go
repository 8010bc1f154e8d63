package pickle

import (
	"bufio"
	"errors"
	"fmt"
	"io"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// Limits bound what a pickle can cost.
type Limits struct {
	Depth  int // of nested lists and dictionaries; under 255
	String int // bytes in one
	Keys   int // in one dictionary, which is searched from end to end
	Items  int // in one list
	Memory int // bytes of decoded data; at most 4 GiB, so that every index fits in a Value
}

// What each thing takes from Limits.Memory. Most take far less once they are packed.
const (
	valueCost     = 4
	largeCost     = 8
	containerCost = 32
	stringCost    = 64 // besides its bytes
)

// Snapshots decode to a few times their size. A run of one-byte empty lists decodes to 36 times, and is refused long
// before it reaches Limits.Memory.
const (
	mostGrowth  = 8
	growthSlack = 16 * bytesize.MiB
)

type decoder struct {
	Data
	in         *bufio.Reader
	limits     Limits
	offset     int
	memoryUsed int
	stack      []Value
	marks      []int // lengths of the stack
	memo       table[Value]
	scratch    []byte
	err        error // the first; the failing opcode runs on with zero values, and Decode then stops
}

// Decode reads one pickle.
func Decode(in *bufio.Reader, limits Limits) (*Data, error) {
	d := &decoder{Data: Data{interned: map[string]Value{}}, in: in, limits: limits}
	for {
		start := d.offset
		op, err := in.ReadByte()
		d.offset++
		switch {
		case err != nil:
			d.failRead(err)
		case op == opStop:
			d.Root = d.pop()
		default:
			d.execute(op)
		}
		if d.memoryUsed > limits.Memory {
			d.fail("the pickle takes more than the limit of %s to decode", bytesize.Format(limits.Memory))
		}
		if d.memoryUsed > growthSlack+mostGrowth*d.offset {
			d.fail("the pickle decodes to more than the limit of %d times its size", mostGrowth)
		}
		if d.err != nil {
			return nil, fmt.Errorf("byte %d: %w", start, d.err)
		}
		if op == opStop {
			return new(d.Data), nil
		}
	}
}

func (d *decoder) fail(format string, args ...any) {
	if d.err == nil {
		d.err = fmt.Errorf(format, args...)
	}
}

func (d *decoder) failRead(err error) {
	if errors.Is(err, io.EOF) || err == io.ErrUnexpectedEOF { //nolint:errorlint // a wrapped one has a better message
		d.fail("the pickle is cut short; copy or dump it again")
	}
	d.fail("%w", err)
}

func (d *decoder) damaged(what string) { d.fail("the pickle is damaged: %s", what) }

// markDepth is how many values of the stack lie below the last mark.
func (d *decoder) markDepth() int {
	if len(d.marks) == 0 {
		return 0
	}
	return d.marks[len(d.marks)-1]
}

func (d *decoder) push(v Value) {
	if len(d.stack) >= d.limits.Items {
		d.failItems()
	}
	d.memoryUsed += valueCost
	d.stack = append(d.stack, v)
}

func (d *decoder) top() Value {
	if len(d.stack) == d.markDepth() {
		d.damaged("an operation lacks its operand")
		return 0
	}
	return d.stack[len(d.stack)-1]
}

func (d *decoder) pop() Value {
	v := d.top()
	d.popN(1)
	return v
}

// popN pops n values. The result lasts until the next push.
func (d *decoder) popN(n int) []Value {
	rest := len(d.stack) - n
	if rest < d.markDepth() {
		d.damaged("an operation lacks its operands")
		return nil
	}
	items := d.stack[rest:]
	d.stack = d.stack[:rest]
	return items
}

func (d *decoder) mark() {
	if len(d.marks) >= d.limits.Depth {
		d.failDepth()
	}
	d.marks = append(d.marks, len(d.stack))
}

func (d *decoder) popToMark() []Value {
	if len(d.marks) == 0 {
		d.damaged("an operation lacks its mark")
		return nil
	}
	items := d.popN(len(d.stack) - d.markDepth())
	d.marks = d.marks[:len(d.marks)-1]
	return items
}

func (d *decoder) failDepth() {
	d.fail("the pickle is nested deeper than the limit of %d", d.limits.Depth)
}

func (d *decoder) failItems() { d.fail("a list is longer than the limit of %d items", d.limits.Items) }

func (d *decoder) pushContainer(tag Value, items []Value) {
	d.memoryUsed += containerCost
	v := tagged(tag, d.containers.add(container{depth: 1}))
	d.fill(v, tag, items)
	d.push(v)
}

// extend adds items to the container on top of the stack.
func (d *decoder) extend(tag Value, items []Value) { d.fill(d.top(), tag, items) }

func (d *decoder) fill(v, tag Value, items []Value) {
	if v.tag() != tag || tag == tagDict && len(items)%2 != 0 {
		d.damaged("items do not suit what they are added to")
		return
	}
	parent := d.containers.at(v.index())
	for _, item := range items {
		if item.IsList() || item.IsDict() {
			child := d.containers.at(item.index())
			child.nested = true
			parent.depth = max(parent.depth, child.depth+1)
		}
	}
	switch count := d.store.len(parent) + len(items); {
	case parent.nested:
		d.fail("the pickle has a list or dictionary that contains itself")
	case int(parent.depth) > d.limits.Depth:
		d.failDepth()
	case tag == tagDict && count > 2*d.limits.Keys:
		d.fail("a dictionary has more than the limit of %d keys", d.limits.Keys)
	case count > d.limits.Items:
		d.failItems()
	default:
		d.store.add(parent, tag, items)
	}
}

// memoPut stores the top of the stack in the memo, which must be filled in order, as picklers do.
// Each entry takes at least two bytes of input, which bounds the size of a real memo.
func (d *decoder) memoPut(index uint64) {
	const slack = 1 << 10
	switch v := d.top(); {
	case index < uint64(d.memo.len):
		*d.memo.at(int(index)) = v
	case index > uint64(d.memo.len) || d.memo.len > d.offset/2+slack:
		d.damaged("its memo is larger than its data")
	default:
		d.memoryUsed += valueCost
		d.memo.add(v)
	}
}

func (d *decoder) memoGet(index uint64) {
	if index >= uint64(d.memo.len) {
		d.damaged("it refers to something that it has not defined")
		return
	}
	d.push(*d.memo.at(int(index)))
}
