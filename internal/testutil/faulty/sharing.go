package faulty

import (
	"os"

	"github.com/gpumem/gpumem/internal/driver"
)

//revive:disable:exported driver.Device documents these methods.

const (
	sharing   = feature(driver.FeatureSharing)
	legacyIPC = feature(driver.FeatureLegacyIPC)
)

func opened(base uintptr) object  { return object{what: "opened IPC handle", id: uint64(base)} }
func words(w driver.Words) object { return object{"registered words", uint64(w.Host), w.Size} }

func (d *Device) CreateSharedPage(size int) (driver.Page, error) {
	return create(d, "CreateSharedPage", func() (driver.Page, error) { return d.optional.CreateSharedPage(size) }, page, sharing)
}

func (d *Device) ExportPage(p driver.Page, writable bool) (*os.File, error) {
	return query(d, "ExportPage", func() (*os.File, error) { return d.optional.ExportPage(p, writable) }, page(p))
}

func (d *Device) ImportPage(f *os.File, size int) (driver.Page, error) {
	return create(d, "ImportPage", func() (driver.Page, error) { return d.optional.ImportPage(f, size) }, page, sharing)
}

func (d *Device) GrantRead(addr uintptr, size int) error {
	return d.call("GrantRead", func() error { return d.optional.GrantRead(addr, size) }, mapped{addr, size})
}

func (d *Device) ExportIPC(addr uintptr) (h driver.IPCHandle, offset int, err error) {
	if err := d.enter("ExportIPC", legacyIPC); err != nil {
		return h, 0, err
	}
	return d.optional.ExportIPC(addr)
}

func (d *Device) OpenIPC(h driver.IPCHandle) (base uintptr, size int, err error) {
	base, err = create(d, "OpenIPC", func() (base uintptr, err error) {
		base, size, err = d.optional.OpenIPC(h)
		return base, err
	}, opened, legacyIPC)
	return base, size, err
}

func (d *Device) CloseIPC(base uintptr) error {
	return d.release("CloseIPC", opened(base), func() error { return d.optional.CloseIPC(base) })
}

func (d *Device) RegisterWords(addr uintptr, size int) (driver.Words, error) {
	return create(d, "RegisterWords", func() (driver.Words, error) { return d.inner.RegisterWords(addr, size) }, words)
}

func (d *Device) UnregisterWords(w driver.Words) error {
	return d.release("UnregisterWords", words(w), func() error { return d.inner.UnregisterWords(w) })
}

func (d *Device) QueueWords(s driver.Stream, w driver.Words, ops []driver.WordOp) error {
	needs := []need{stream(s)}
	if w.Host != 0 {
		needs = append(needs, words(w))
	}
	return d.call("QueueWords", func() error { return d.inner.QueueWords(s, w, ops) }, needs...)
}
