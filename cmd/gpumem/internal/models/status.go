package models

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/display"
)

// Status implements [control.Catalog]. A model that was removed is listed while clients hold its memory.
func (c *Catalog) Status() control.Status {
	status := control.Status{LimitBytes: c.cfg.Limit}
	c.mu.Lock()
	defer c.mu.Unlock()
	rows := map[string]control.ModelStatus{}
	for name, m := range c.models {
		rows[name] = m.status()
	}
	for mem := range c.memories {
		row, listed := rows[mem.model]
		if !listed {
			row = control.ModelStatus{Name: mem.model, State: control.Removed}
		}
		if row.ReservedBytes += mem.size; mem.old {
			row.OldBytes += mem.size
		}
		rows[mem.model] = row
		status.ReservedBytes += mem.size
	}
	for _, name := range slices.Sorted(maps.Keys(rows)) {
		status.Models = append(status.Models, rows[name])
	}
	return status
}

// status needs Catalog.mu.
func (m *model) status() control.ModelStatus {
	row := control.ModelStatus{Name: m.name, Path: m.label, Tensors: m.tensors, Bytes: m.bytes, WantedBytes: m.wanted, Clients: m.clients}
	row.State = cmp.Or(m.activity, control.Unloaded)
	if m.current != nil {
		row.State, row.Generation = cmp.Or(m.activity, control.Loaded), m.current.generation
	}
	if m.failure != nil {
		const mostBytes = 4096
		row.Error = display.Short(m.failure.Error(), mostBytes)
	}
	return row
}
