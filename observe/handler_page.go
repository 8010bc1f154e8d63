package observe

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/callsite"
	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const mostMaps = 6

func (h *handler) page() *report.Page {
	events, stats, now := h.History.events(), h.dev.Stats(), time.Now()
	program, _ := os.Executable()
	page := &report.Page{
		Title: filepath.Base(program), Subject: fmt.Sprintf("process %d at %s", os.Getpid(), now.Format("15:04:05 MST")),
		Device: h.dev.Info(), Figures: figures(stats), Maps: h.maps(), Sites: h.sites(events), LiveLabel: "In use",
		Failures: h.failures(), Accounts: accounts(stats), Budgets: h.budgets(),
	}
	server := control.StatusOf(h.Server)
	page.Members, page.Models = memberRows(server), modelRows(server)
	for _, d := range h.downloads() {
		if d.available {
			page.Links = append(page.Links, report.Link{Label: d.label, URL: "?download=" + d.name})
		}
	}
	if len(events) == 0 {
		note := "Nothing has been recorded yet."
		if h.History == nil {
			note = "This needs a history: set HandlerConfig.History to the result of observe.StartHistory."
		}
		page.Timelines.Note, page.Sizes.Note = note, note
		return page
	}
	page.Timelines = h.timelines(events, stats, now)
	page.Sizes.Note, page.Sizes.Content = "Every block in the history, as requested.", &report.Sizes{}
	for _, e := range events {
		if e.Action == allocated || e.Action == existing {
			page.Sizes.Content.Add(e.Size)
		}
	}
	return page
}

func figures(stats gpumem.Stats) []report.Figure {
	gpu := stats.Kinds[gpumem.GPU]
	var failures int64
	for _, usage := range stats.Kinds {
		failures += usage.Failures
	}
	inUse, detail := gpu.InUse, "gpu buffers: "+report.Count(int(gpu.Allocs-gpu.Frees))
	if gpu.Breakdown.Graphs > 0 {
		inUse, detail = gpu.Breakdown.InUse, "and "+bytesize.Format(gpu.Breakdown.Graphs)+" kept by graphs"
	}
	figures := []report.Figure{
		{Label: "In use", Value: bytesize.Format(inUse), Detail: detail},
		{Label: "Reserved", Value: bytesize.Format(gpu.Reserved), Detail: "peak " + bytesize.Format(gpu.PeakReserved)},
		{Label: "Allocations", Value: report.Count(int(gpu.Allocs)), Detail: report.Count(int(gpu.Waits)) + " waited"},
		{Label: "Failures", Value: report.Count(int(failures)), Detail: "out of memory"},
		{Label: "Page moves", Value: report.Count(int(gpu.PageMoves)), Detail: "since opening"},
	}
	for _, kind := range slices.Sorted(maps.Keys(stats.Kinds)) {
		if usage := stats.Kinds[kind]; kind != gpumem.GPU && usage.Reserved > 0 {
			figures = append(figures, report.Figure{
				Label: "In use, " + kind.String(), Value: bytesize.Format(usage.InUse), Detail: bytesize.Format(usage.Reserved) + " reserved",
			})
		}
	}
	return figures
}

func (h *handler) timelines(events []event, stats gpumem.Stats, end time.Time) (section report.Section[[]*report.Timeline]) {
	h.History.mu.Lock()
	stopped := h.History.stopped
	h.History.mu.Unlock()
	section.Note = "From the oldest event kept until now. Reserved is read at each allocation and free, so a fall can show late."
	if stopped {
		section.Note, end = "The history has stopped; this ends at its last event.", events[len(events)-1].Time
	}
	start := events[0].Time
	timelines, inUse := map[gpumem.Kind]*report.Timeline{}, map[gpumem.Kind]int{}
	for _, e := range events {
		if timelines[e.Kind] == nil {
			timelines[e.Kind] = report.OverTime(start, end)
		}
		inUse[e.Kind] += e.inUseDelta()
		timelines[e.Kind].Add(float64(e.Time.Sub(start)), inUse[e.Kind], e.Reserved)
	}
	for _, kind := range slices.Sorted(maps.Keys(timelines)) {
		if !stopped { // end with the current figures, since a Trim changes them without an event
			timelines[kind].Add(float64(end.Sub(start)), stats.Kinds[kind].InUse, stats.Kinds[kind].Reserved)
		}
		if len(timelines) > 1 || kind != gpumem.GPU {
			timelines[kind].Title = "Kind " + kind.String()
		}
		section.Content = append(section.Content, timelines[kind])
	}
	return section
}

// inUseDelta is what the event adds to the bytes in use.
func (e event) inUseDelta() int {
	switch e.Action {
	case allocated, existing:
		return e.Size
	case freed:
		return -e.Size
	}
	return 0
}

func (h *handler) maps() (section report.Section[[]report.Map]) {
	type pool struct {
		*gpumem.Allocator
		gpumem.AllocatorStats
	}
	var pools []pool
	for _, a := range (*core.Device)(h.dev).Allocators() {
		if stats := (*gpumem.Allocator)(a).Stats(); stats.Strategy == gpumem.Pool && stats.Reserved > 0 {
			pools = append(pools, pool{(*gpumem.Allocator)(a), stats})
		}
	}
	slices.SortStableFunc(pools, func(a, b pool) int { return cmp.Compare(b.Reserved, a.Reserved) })
	section.Note = "Each pool as it is now. In use includes rounding and what graphs keep."
	if len(pools) > mostMaps {
		section.Note, pools = fmt.Sprintf("The largest %d of %d pools, as they are now.", mostMaps, len(pools)), pools[:mostMaps]
	}
	for _, p := range pools {
		if segments, _ := p.Segments(); len(segments) > 0 { // it may have just closed
			title := fmt.Sprintf("Pool “%s”: %s memory in %s", p.Name, p.Kind, p.Path)
			section.Content = append(section.Content, report.Map{Title: title, Segments: segments})
		}
	}
	if section.Content == nil {
		section.Note = "No pool has memory mapped. Allocators of the other strategies have no map."
	}
	return section
}

func (h *handler) sites(events []event) (section report.Section[*report.Sites]) {
	const open = " Open a site for its heaviest stack."
	switch {
	case h.Profile != nil:
		section.Note, section.Content = "From the profile, over all kinds."+open, &report.Sites{}
		if h.Profile.rate > 1 {
			section.Note = "Estimated from the profile's samples, over all kinds." + open
		}
		for _, s := range h.Profile.Sites() {
			section.Content.Add(pageFrames(s.Frames), report.Tally{Live: int(s.InUseBytes), Count: int(s.AllocObjects), Bytes: int(s.AllocBytes)})
		}
	case slices.ContainsFunc(events, func(e event) bool { return len(e.stack) > 0 }):
		section.Note, section.Content = "From the history."+open, historySites(events)
	default:
		section.Note = "There are no call stacks. They come from HandlerConfig.Profile, or from a History that records them."
	}
	return section
}

func historySites(events []event) *report.Sites {
	var firstOfStack []event
	tallies := map[string]*report.Tally{}
	for _, e := range events {
		key := callsite.Key(e.stack)
		if e.Action == failed {
			continue
		} else if tallies[key] == nil {
			tallies[key], firstOfStack = &report.Tally{}, append(firstOfStack, e)
		}
		tallies[key].Live += e.inUseDelta()
		if e.Action != freed {
			tallies[key].Add(report.Tally{Count: 1, Bytes: e.Size})
		}
	}
	sites := &report.Sites{}
	for _, e := range firstOfStack {
		sites.Add(pageFrames(callsite.Frames(e.stack)), *tallies[callsite.Key(e.stack)])
	}
	return sites
}

func pageFrames(frames []runtime.Frame) []report.Frame {
	result := make([]report.Frame, len(frames))
	for i, f := range frames {
		result[i] = report.Frame{Function: path.Base(f.Function), File: f.File, Line: f.Line}
	}
	return result
}
