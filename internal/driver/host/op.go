package host

import (
	"fmt"
	"runtime/debug"

	"github.com/gpumem/gpumem/internal/driver"
)

type opCode string

const (
	opCopy     opCode = "copy"
	opFill     opCode = "fill"
	opPrefetch opCode = "prefetch"
	opRun      opCode = "function"
	opRecord   opCode = "record"
	opWait     opCode = "wait"
	opPoolFree opCode = "free"
)

// op is one queued operation, as data, so that what it touches can be read off.
type op struct {
	code opCode
	// rows is the bytes touched. A copy has both sides. A fill is rows of one element each, and a prefetch one row.
	rows    driver.Rows
	regions []*region // what rows lay in when the operation was queued
	value   uint32    // of a fill
	fn      func()    // of a run
	kernel  bool      // the run is a kernel's twin, which a graph may hold
	mark    *mark     // of a record or a wait
	pool    *pool     // of a free
	block   *region   // of a free
}

// dst and src run from the start of a side's first row to the end of its last.
func (o *op) dst() extent { return extent{o.rows.Dst, (o.rows.Count-1)*o.rows.DstPitch + o.rows.Width} }
func (o *op) src() extent { return extent{o.rows.Src, (o.rows.Count-1)*o.rows.SrcPitch + o.rows.Width} }

// execute does the part of the operation that takes time, with no lock held. It returns a memory fault as an error.
func (o *op) execute(lost <-chan struct{}) (fault error) {
	debug.SetPanicOnFault(true)
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			fault = fmt.Errorf("illegal address: a queued %s touched %#x", o.code, cause.Addr())
		default:
			panic(cause)
		}
	}()
	switch o.code {
	case opCopy:
		copyRows(o.rows)
	case opFill:
		fill(driver.Bytes(o.rows.Dst, o.dst().size), o.value, o.rows.Width)
	case opRun:
		o.fn()
	case opWait:
		select {
		case <-o.mark.reached:
		case <-lost:
		}
	case opPrefetch, opRecord, opPoolFree:
	}
	return nil
}

// stride bounds one memmove, which the Go runtime cannot interrupt.
const stride = 1 << 20

func copyRows(r driver.Rows) {
	for row := range r.Count {
		dst := driver.Bytes(r.Dst+uintptr(row*r.DstPitch), r.Width)
		src := driver.Bytes(r.Src+uintptr(row*r.SrcPitch), r.Width)
		for done := 0; done < r.Width; done += stride {
			copy(dst[done:], src[done:min(done+stride, r.Width)])
		}
	}
}

// fill writes little-endian elements, as a GPU does.
func fill(dst []byte, value uint32, width int) {
	for i := range width {
		dst[i] = byte(value >> (8 * i))
	}
	for done := width; done < len(dst); {
		done += copy(dst[done:], dst[:min(done, stride)])
	}
}
