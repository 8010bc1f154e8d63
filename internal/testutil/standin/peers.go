package standin

// Link is how the GPUs reach each other.
type Link int

// The links. A new driver's is Linked.
const (
	Linked Link = iota
	Unlinked
	// Lossy offers peer access and drops the bytes, as some IOMMU settings do.
	Lossy
)

// SetLink changes the link between all GPUs.
func (d *Driver) SetLink(link Link) { d.call("standin_set_link", "", int(link), 0) }

// HidePeers makes importing another GPU's page fail, as it does for processes that each see only their own GPU.
func (d *Driver) HidePeers() { d.set("hidden_peers", 1) }
