package faulty

import "github.com/gpumem/gpumem/internal/driver"

//revive:disable:exported driver.Device documents these methods.

const (
	multicast = feature(driver.FeatureMulticast)
	fabric    = feature(driver.FeatureFabric)
)

func binding(p driver.Page, size int) object { return object{"multicast binding", uint64(p), size} }

func (d *Device) CreateFabricPage(size int) (driver.Page, error) {
	return create(d, "CreateFabricPage", func() (driver.Page, error) { return d.optional.CreateFabricPage(size) }, page, fabric)
}

func (d *Device) ExportFabric(p driver.Page) (driver.FabricHandle, error) {
	return query(d, "ExportFabric", func() (driver.FabricHandle, error) { return d.optional.ExportFabric(p) }, page(p))
}

func (d *Device) ImportFabric(h driver.FabricHandle) (driver.Page, error) {
	return create(d, "ImportFabric", func() (driver.Page, error) { return d.optional.ImportFabric(h) }, page, fabric)
}

func (d *Device) MulticastGranularity(t driver.Team) (int, error) {
	return query(d, "MulticastGranularity", func() (int, error) { return d.optional.MulticastGranularity(t) }, multicast)
}

func (d *Device) CreateMulticast(t driver.Team) (driver.Page, error) {
	return create(d, "CreateMulticast", func() (driver.Page, error) { return d.optional.CreateMulticast(t) }, page, multicast)
}

func (d *Device) JoinMulticast(team driver.Page) error {
	return d.call("JoinMulticast", func() error { return d.optional.JoinMulticast(team) }, page(team))
}

func (d *Device) BindMulticast(team, p driver.Page, size int) error {
	err := d.call("BindMulticast", func() error { return d.optional.BindMulticast(team, p, size) }, page(team), page(p))
	if err == nil {
		d.count(binding(team, size), 1)
	}
	return err
}

func (d *Device) UnbindMulticast(team driver.Page, size int) error {
	return d.release("UnbindMulticast", binding(team, size), func() error { return d.optional.UnbindMulticast(team, size) }, page(team))
}
