package faulty

import "github.com/gpumem/gpumem/internal/driver"

//revive:disable:exported driver.Device documents these methods.

func graph(g driver.Graph) object { return object{what: "graph", id: uint64(g)} }

func (d *Device) BeginCapture(s driver.Stream) error {
	err := d.call("BeginCapture", func() error { return d.inner.BeginCapture(s) }, uncaptured(s))
	if err == nil {
		d.noteBegin(s)
	}
	return err
}

// EndCapture does reach the device when it is made to fail, since a capture ends either way.
func (d *Device) EndCapture(s driver.Stream) (driver.Graph, error) {
	refusal := d.enter("EndCapture", stream(s))
	g, err := d.inner.EndCapture(s)
	d.noteEnd(s)
	switch {
	case err != nil:
		return 0, err
	case refusal != nil:
		_ = d.inner.DestroyGraph(g) // The device reports at its Close what it still holds.
		return 0, refusal
	}
	d.count(graph(g), 1)
	return g, nil
}

func (d *Device) AbandonCapture(s driver.Stream) {
	d.inner.AbandonCapture(s)
	d.noteEnd(s)
}

func (d *Device) LaunchGraph(g driver.Graph, s driver.Stream) error {
	return d.call("LaunchGraph", func() error { return d.inner.LaunchGraph(g, s) }, graph(g), uncaptured(s))
}

func (d *Device) DestroyGraph(g driver.Graph) error {
	return d.release("DestroyGraph", graph(g), func() error { return d.inner.DestroyGraph(g) })
}
