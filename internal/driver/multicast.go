package driver

// The features that tie GPUs together.
const (
	// FeatureMulticast is a switch that stores to many GPUs at once, and sums what it loads from them.
	FeatureMulticast Feature = "multicast"
	// FeatureFabric is pages that travel as plain bytes, to other nodes too.
	FeatureFabric Feature = "fabric"
)

// FabricHandle is a CUmemFabricHandle.
type FabricHandle [64]byte

// Team describes a multicast object.
type Team struct {
	Devices, Size int
	// Fabric makes it travel by ExportFabric rather than by ExportPage.
	Fabric bool
}

// Fabric makes pages that other nodes can import. They are mapped and released as other pages are.
type Fabric interface {
	// CreateFabricPage is CreatePage for a page that ExportFabric takes.
	CreateFabricPage(size int) (Page, error)
	// ExportFabric gives a name that is valid while the page's handle is.
	ExportFabric(Page) (FabricHandle, error)
	ImportFabric(FabricHandle) (Page, error)
}

// Multicast makes multicast objects, which are exported, mapped and released as pages are.
type Multicast interface {
	// MulticastGranularity is the unit of an object's size, and of the address that it is mapped at.
	MulticastGranularity(Team) (int, error)
	CreateMulticast(Team) (Page, error)
	// JoinMulticast adds this device to the team for good. Until the team is full, BindMulticast and a Map of the
	// object block, and nothing can end that wait.
	JoinMulticast(object Page) error
	// BindMulticast makes an exportable page of this device's its part of the object. Both have the given size.
	BindMulticast(object, page Page, size int) error
	UnbindMulticast(object Page, size int) error
}
