package gpumem_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// lender is a Resource that draws on the device's default pools.
type lender struct {
	testdev.Rig
	spoil func(*gpumem.Region) // damages a region on its way out

	mu                sync.Mutex
	allocErr, freeErr error
	requests          []gpumem.Request
	out               int
}

func (l *lender) Alloc(request gpumem.Request) (gpumem.Region, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.allocErr != nil {
		return gpumem.Region{}, l.allocErr
	}
	b, err := request.Device.Allocator(request.Kind).Alloc(l.S, request.Size)
	if err != nil {
		return gpumem.Region{}, err
	}
	ptr, err := b.Ptr(l.S)
	region := gpumem.Region{Ptr: ptr, Size: request.Size, Tag: b}
	if l.spoil != nil {
		l.spoil(&region)
	}
	l.requests, l.out = append(l.requests, request), l.out+1
	return region, err
}

func (l *lender) Free(region gpumem.Region) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.freeErr != nil {
		return l.freeErr
	}
	l.out--
	return region.Tag.(gpumem.Buffer).Free()
}

func (l *lender) lent() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.out
}

func (r streamPair) eachResourceStrategy(kind gpumem.Kind, test func(streamPair, *lender, *gpumem.Allocator)) {
	for _, strategy := range []gpumem.Strategy{gpumem.Pool, gpumem.Direct} {
		r.run(fmt.Sprint(kind, " ", strategy), func(r streamPair) {
			l := &lender{Rig: r.Rig}
			a := r.NewAllocator(gpumem.AllocatorConfig{Kind: kind, Strategy: strategy, Resource: l})
			test(r, l, a)
			r.OK(a.Close())
			r.equal("regions still out after Close", l.lent(), 0)
		})
	}
}

func TestResourceGetsRegionsBackOnlyAfterTheirWork(t *testing.T) {
	r := newPair(t)
	for _, kind := range everyKind {
		r.eachResourceStrategy(kind, func(r streamPair, l *lender, a *gpumem.Allocator) {
			b := r.Own(a.Alloc(r.S, 1001))
			if got := l.requests[0]; got.Device != r.Dev || got.Kind != kind || got.Size < 1001 || got.Size%256 != 0 {
				r.Errorf("the request was for %d bytes of %v", got.Size, got.Kind)
			}
			r.OK(b.Fill(r.S, 1))
			r.Holds(b, r.scribble(b))

			resume := r.Stall(r.S)
			r.OK(b.Fill(r.S, 2), b.Free())
			r.refused(errorOf(a.Trim(r.brief(), 0)), "deadline")
			r.equal("regions out while work is queued", l.lent(), 1)
			resume()
			r.OK(errorOf(a.Trim(r.Ctx, 0)))
			r.equal("regions out and bytes reserved", []int{l.lent(), a.Stats().Reserved}, []int{0, 0})
		})
	}
}

func TestResourceErrorsReachTheCaller(t *testing.T) {
	newPair(t).eachResourceStrategy(gpumem.Host, func(r streamPair, l *lender, a *gpumem.Allocator) {
		for _, fault := range []error{errors.New("arena offline"), fmt.Errorf("arena full: %w", gpumem.ErrOutOfMemory)} {
			l.allocErr = fault
			err := errorOf(a.Alloc(nil, 8))
			r.refused(err, fault, fault.Error())
			r.equal("out of memory", errors.Is(err, gpumem.ErrOutOfMemory), errors.Is(fault, gpumem.ErrOutOfMemory))
		}
		l.allocErr, l.freeErr = nil, errors.New("arena locked")
		r.OK(r.Own(a.Alloc(nil, 8)).Free())
		r.refused(errorOf(a.Trim(r.Ctx, 0)), l.freeErr)
		l.freeErr = nil // Close tries again.
	})
}

func TestBadRegionsAreRefusedAndGivenBack(t *testing.T) {
	newPair(t).eachResourceStrategy(gpumem.Host, func(r streamPair, l *lender, a *gpumem.Allocator) {
		for cause, spoil := range map[string]func(*gpumem.Region){
			"returned 1 bytes":      func(region *gpumem.Region) { region.Size = 1 },
			"address 0x0":           func(region *gpumem.Region) { region.Ptr = 0 },
			"not a multiple of 256": func(region *gpumem.Region) { region.Ptr += 8 },
		} {
			l.spoil = spoil
			r.refused(errorOf(a.Alloc(nil, 8)), "the resource failed", cause)
			r.equal("regions out and bytes reserved", []int{l.lent(), a.Stats().Reserved}, []int{0, 0})
		}
	})
}
