package pickle

import (
	"io"
	"math/big"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// The opcodes of plain data, named as in Python's pickletools.
const (
	opProto           = 0x80
	opStop            = '.'
	opFrame           = 0x95
	opMark            = '('
	opNone            = 'N'
	opNewTrue         = 0x88
	opNewFalse        = 0x89
	opBinFloat        = 'G'
	opBinInt1         = 'K'
	opBinInt2         = 'M'
	opBinInt          = 'J'
	opLong1           = 0x8a
	opInt             = 'I'
	opLong            = 'L'
	opShortBinUnicode = 0x8c
	opShortBinString  = 'U'
	opShortBinBytes   = 'C'
	opBinUnicode      = 'X'
	opBinString       = 'T'
	opBinBytes        = 'B'
	opBinUnicode8     = 0x8d
	opBinBytes8       = 0x8e
	opEmptyList       = ']'
	opEmptyTuple      = ')'
	opTuple1          = 0x85
	opTuple2          = 0x86
	opTuple3          = 0x87
	opList            = 'l'
	opTuple           = 't'
	opAppend          = 'a'
	opAppends         = 'e'
	opEmptyDict       = '}'
	opDict            = 'd'
	opSetItem         = 's'
	opSetItems        = 'u'
	opMemoize         = 0x94
	opBinPut          = 'q'
	opLongBinPut      = 'r'
	opBinGet          = 'h'
	opLongBinGet      = 'j'
)

// codeOpcodes import, call or look up something outside the pickle.
var codeOpcodes = map[byte]string{
	'c': "GLOBAL", 0x93: "STACK_GLOBAL", 'R': "REDUCE", 'b': "BUILD", 'i': "INST", 'o': "OBJ", 0x81: "NEWOBJ", 0x92: "NEWOBJ_EX",
	'P': "PERSID", 'Q': "BINPERSID", 0x82: "EXT1", 0x83: "EXT2", 0x84: "EXT4",
}

// execute runs one opcode.
func (d *decoder) execute(op byte) {
	switch op {
	case opProto:
		d.uint(1)
	case opFrame:
		d.uint(8)
	case opMark:
		d.mark()

	case opNone, opNewTrue, opNewFalse:
		d.push(0)
	case opBinFloat:
		d.uint(8)
		d.push(0)
	case opBinInt1:
		d.pushInt(d.uint(1))
	case opBinInt2:
		d.pushInt(d.uint(2))
	case opBinInt:
		d.pushInt(uint64(int32(d.uint(4))))
	case opLong1:
		d.pushLong(d.bytes(d.uint(1)))
	case opInt, opLong:
		d.pushDecimal()

	case opShortBinUnicode, opShortBinString, opShortBinBytes:
		d.pushString(d.bytes(d.uint(1)))
	case opBinUnicode, opBinString, opBinBytes:
		d.pushString(d.bytes(d.uint(4)))
	case opBinUnicode8, opBinBytes8:
		d.pushString(d.bytes(d.uint(8)))

	case opEmptyList, opEmptyTuple:
		d.pushContainer(tagList, nil)
	case opTuple1, opTuple2, opTuple3:
		d.pushContainer(tagList, d.popN(int(op-opTuple1)+1))
	case opList, opTuple:
		d.pushContainer(tagList, d.popToMark())
	case opAppend:
		d.extend(tagList, d.popN(1))
	case opAppends:
		d.extend(tagList, d.popToMark())
	case opEmptyDict:
		d.pushContainer(tagDict, nil)
	case opDict:
		d.pushContainer(tagDict, d.popToMark())
	case opSetItem:
		d.extend(tagDict, d.popN(2))
	case opSetItems:
		d.extend(tagDict, d.popToMark())

	case opMemoize:
		d.memoPut(uint64(d.memo.len))
	case opBinPut:
		d.memoPut(d.uint(1))
	case opLongBinPut:
		d.memoPut(d.uint(4))
	case opBinGet:
		d.memoGet(d.uint(1))
	case opLongBinGet:
		d.memoGet(d.uint(4))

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
	if size > uint64(d.limits.String) {
		d.fail("a string is longer than the limit of %s", bytesize.Format(d.limits.String))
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
		d.memoryUsed += stringCost + len(kept)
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
	d.memoryUsed += largeCost
	d.push(tagged(tagLarge, d.large.Len()))
	d.large.Append(bits>>32, uint64(uint32(bits)))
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
