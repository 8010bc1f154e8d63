package multicast

import (
	"os"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ranks"
)

// passPage gives the other ranks this one's page, unless that is 0, and calls take with each of theirs, which take
// then owns. made is the outcome of making the page.
func (b *builder) passPage(step string, page driver.Page, made error, take func(rank int, page driver.Page) error) error {
	if b.info.Handles == Fabric {
		return b.passFabric(step, page, made, take)
	}
	var f *os.File
	if made == nil && page != 0 {
		f, made = b.extensions().ExportPage(page, true)
	}
	return b.passFile(step, f, made, func(rank int, f *os.File) error {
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

// passFile calls use with the file of each rank that has one, this rank included, and closes them all.
func (b *builder) passFile(step string, f *os.File, made error, use func(rank int, f *os.File) error) error {
	var own []int
	if f != nil {
		defer f.Close()
		own = []int{int(f.Fd())}
	}
	all, err := b.g.AllGatherDescriptors(b.ctx, "multicast: "+step, own, made)
	if err != nil {
		return during(step, err)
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

func (b *builder) passFabric(step string, page driver.Page, made error, take func(rank int, page driver.Page) error) error {
	var own *driver.FabricHandle
	if made == nil && page != 0 {
		own = new(driver.FabricHandle)
		*own, made = b.extensions().ExportFabric(page)
	}
	all, err := ranks.Gather(b.ctx, b.g, "multicast: "+step, own, made)
	if err != nil {
		return during(step, err)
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
