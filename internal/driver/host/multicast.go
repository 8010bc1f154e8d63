package host

import "github.com/gpumem/gpumem/internal/driver"

// CreateFabricPage is unsupported.
func (d *Device) CreateFabricPage(int) (driver.Page, error) {
	return 0, d.Supports(driver.FeatureFabric)
}

// ExportFabric is unsupported.
func (d *Device) ExportFabric(driver.Page) (driver.FabricHandle, error) {
	return driver.FabricHandle{}, d.Supports(driver.FeatureFabric)
}

// ImportFabric is unsupported.
func (d *Device) ImportFabric(driver.FabricHandle) (driver.Page, error) {
	return 0, d.Supports(driver.FeatureFabric)
}

// MulticastGranularity is unsupported.
func (d *Device) MulticastGranularity(driver.Team) (int, error) { return 0, d.noMulticast() }

// CreateMulticast is unsupported.
func (d *Device) CreateMulticast(driver.Team) (driver.Page, error) { return 0, d.noMulticast() }

// JoinMulticast is unsupported.
func (d *Device) JoinMulticast(driver.Page) error { return d.noMulticast() }

// BindMulticast is unsupported.
func (d *Device) BindMulticast(_, _ driver.Page, _ int) error { return d.noMulticast() }

// UnbindMulticast is unsupported.
func (d *Device) UnbindMulticast(driver.Page, int) error { return d.noMulticast() }

func (d *Device) noMulticast() error { return d.Supports(driver.FeatureMulticast) }
