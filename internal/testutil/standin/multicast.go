package standin

// State is that of the switch or the fabric.
type State int

// The states. A faulty switch loses what it is sent. A faulty fabric is offered, and then refuses every page.
const (
	Absent State = iota
	Working
	Faulty
)

// SetSwitch sets what joins the GPUs for multicast.
func (d *Driver) SetSwitch(s State) { d.set("switch_state", int(s)) }

// SetFabric sets whether there are fabric handles.
func (d *Driver) SetFabric(s State) { d.set("fabric_state", int(s)) }

// SetSwitchSlots sets how many multicast objects can be bound at once. A new driver's switch takes 128.
func (d *Driver) SetSwitchSlots(n int) { d.set("switch_slots", n) }
