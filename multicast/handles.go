package multicast

import (
	"os"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ranks"
)

// exchangePages sends this rank's page, unless it is 0, to the other ranks, and calls take with each of theirs, which
// take then owns. createErr is the error from creating the page, which all ranks then get.
func (b *builder) exchangePages(step string, page driver.Page, createErr error, take func(rank int, page driver.Page) error) error {
	if b.info.Handles == Fabric {
		return b.exchangeFabric(step, page, createErr, take)
	}
	var f *os.File
	if createErr == nil && page != 0 {
		f, createErr = b.extensions().ExportPage(page, true)
	}
	return b.exchangeFiles(step, f, createErr, func(rank int, f *os.File) error {
		if rank == b.rank {
			return nil
		}
		imported, err := b.extensions().ImportPage(f, b.stride)
		if err != nil {
			return err
		}
		return take(rank, imported)
	})
}

// exchangeFiles calls use with the file of each rank that has one, this rank included, and closes them all.
func (b *builder) exchangeFiles(step string, f *os.File, createErr error, use func(rank int, f *os.File) error) error {
	var own []int
	if f != nil {
		defer f.Close()
		own = []int{int(f.Fd())}
	}
	all, err := b.g.AllGatherDescriptors(b.ctx, "multicast: "+step, own, createErr)
	if err != nil {
		return wrapStep(step, err)
	}
	for rank, fds := range all {
		for _, fd := range fds {
			received := os.NewFile(uintptr(fd), "gpumem-multicast")
			if err == nil {
				err = use(rank, received)
			}
			_ = received.Close() // Nothing was written through it.
		}
	}
	return b.agree(step, err)
}

func (b *builder) exchangeFabric(step string, page driver.Page, createErr error, take func(rank int, page driver.Page) error) error {
	var own *driver.FabricHandle
	if createErr == nil && page != 0 {
		own = new(driver.FabricHandle)
		*own, createErr = b.extensions().ExportFabric(page)
	}
	all, err := ranks.Gather(b.ctx, b.g, "multicast: "+step, own, createErr)
	if err != nil {
		return wrapStep(step, err)
	}
	for rank, handle := range all {
		if err == nil && handle != nil && rank != b.rank {
			if page, err = b.extensions().ImportFabric(*handle); err == nil {
				err = take(rank, page)
			}
		}
	}
	return b.agree(step, err)
}
