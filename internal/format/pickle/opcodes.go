package pickle

import (
	"io"
	"math/big"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const (
	opProto = 0x80
	opStop  = '.'
)

// codeOpcodes import, call or look up something outside the pickle.
var codeOpcodes = map[byte]string{
	'c': "GLOBAL", 0x93: "STACK_GLOBAL", 'R': "REDUCE", 'b': "BUILD", 'i': "INST", 'o': "OBJ", 0x81: "NEWOBJ", 0x92: "NEWOBJ_EX",
	'P': "PERSID", 'Q': "BINPERSID", 0x82: "EXT1", 0x83: "EXT2", 0x84: "EXT4",
}

// execute runs one opcode. The names are those of Python's pickletools.
func (d *decoder) execute(op byte) {
	switch op {
	case opProto:
		d.uint(1)
	case 0x95: // FRAME
		d.uint(8)
	case '(': // MARK
		d.mark()

	case 'N', 0x88, 0x89: // NONE, NEWTRUE, NEWFALSE
		d.push(0)
	case 'G': // BINFLOAT
		d.uint(8)
		d.push(0)
	case 'K': // BININT1
		d.pushInt(d.uint(1))
	case 'M': // BININT2
		d.pushInt(d.uint(2))
	case 'J': // BININT
		d.pushInt(uint64(int32(d.uint(4))))
	case 0x8a: // LONG1
		d.pushLong(d.bytes(d.uint(1)))
	case 'I', 'L': // INT, LONG
		d.pushDecimal()

	case 0x8c, 'U', 'C': // SHORT_BINUNICODE, SHORT_BINSTRING, SHORT_BINBYTES
		d.pushString(d.bytes(d.uint(1)))
	case 'X', 'T', 'B': // BINUNICODE, BINSTRING, BINBYTES
		d.pushString(d.bytes(d.uint(4)))
	case 0x8d, 0x8e: // BINUNICODE8, BINBYTES8
		d.pushString(d.bytes(d.uint(8)))

	case ']', ')': // EMPTY_LIST, EMPTY_TUPLE
		d.pushContainer(tagList, nil)
	case 0x85, 0x86, 0x87: // TUPLE1, TUPLE2, TUPLE3
		d.pushContainer(tagList, d.take(int(op-0x84)))
	case 'l', 't': // LIST, TUPLE
		d.pushContainer(tagList, d.takeMarked())
	case 'a': // APPEND
		d.extend(tagList, d.take(1))
	case 'e': // APPENDS
		d.extend(tagList, d.takeMarked())
	case '}': // EMPTY_DICT
		d.pushContainer(tagDict, nil)
	case 'd': // DICT
		d.pushContainer(tagDict, d.takeMarked())
	case 's': // SETITEM
		d.extend(tagDict, d.take(2))
	case 'u': // SETITEMS
		d.extend(tagDict, d.takeMarked())

	case 0x94: // MEMOIZE
		d.remember(uint64(d.memo.len))
	case 'q': // BINPUT
		d.remember(d.uint(1))
	case 'r': // LONG_BINPUT
		d.remember(d.uint(4))
	case 'h': // BINGET
		d.recall(d.uint(1))
	case 'j': // LONG_BINGET
		d.recall(d.uint(4))

	default:
		if name, ok := codeOpcodes[op]; ok {
			d.fail("the pickle refers to Python code or objects (%s), but only plain data is read", name)
		}
		d.fail("the pickle is damaged, or is not plain data: it has opcode %#02x", op)
	}
}

// uint reads a little-endian number.
func (d *decoder) uint(size int) (n uint64) {
	for i := range size {
		b, err := d.in.ReadByte()
		if err != nil {
			d.failRead(err)
			return 0
		}
		n |= uint64(b) << (8 * i)
	}
	d.offset += size
	return n
}

// bytes reads size bytes, which last until the next call.
func (d *decoder) bytes(size uint64) []byte {
	if size > uint64(d.most.String) {
		d.fail("a string is longer than the limit of %s", bytesize.Format(d.most.String))
		return nil
	}
	d.scratch = slices.Grow(d.scratch[:0], int(size))[:size]
	if _, err := io.ReadFull(d.in, d.scratch); err != nil {
		d.failRead(err)
	}
	d.offset += int(size)
	return d.scratch
}

func (d *decoder) pushString(text []byte) {
	v, ok := d.interned[string(text)]
	if !ok {
		kept := string(text)
		d.spent += stringCost + len(kept)
		v = tagged(tagString, d.strings.add(kept))
		d.interned[kept] = v
	}
	d.push(v)
}

func (d *decoder) pushInt(bits uint64) {
	if bits <= maxIndex {
		d.push(tagged(tagSmall, int(bits)))
		return
	}
	d.spent += largeCost
	d.push(tagged(tagLarge, d.large.add(bits)))
}

// pushLong takes little-endian two's complement. A number that needs more than 64 bits is not kept.
func (d *decoder) pushLong(digits []byte) {
	var bits uint64
	if n := len(digits); n > 9 || n == 9 && digits[8] != 0 {
		d.push(0)
		return
	} else if n > 0 && digits[n-1] >= 0x80 {
		bits = ^bits
	}
	for _, digit := range slices.Backward(digits) {
		bits = bits<<8 | uint64(digit)
	}
	d.pushInt(bits)
}

// pushDecimal reads a number in text, which picklers in other languages write where 32 bits are too few.
func (d *decoder) pushDecimal() {
	const mostDigits = 32
	var text []byte
	for c := byte(d.uint(1)); c != '\n' && len(text) <= mostDigits; c = byte(d.uint(1)) {
		text = append(text, c)
	}
	switch n, ok := new(big.Int).SetString(strings.TrimSuffix(string(text), "L"), 10); {
	case !ok || len(text) > mostDigits:
		d.damaged("a number is malformed")
	case n.IsUint64():
		d.pushInt(n.Uint64())
	case n.IsInt64():
		d.pushInt(uint64(n.Int64()))
	default:
		d.push(0)
	}
}
