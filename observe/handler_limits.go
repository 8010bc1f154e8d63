package observe

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/callsite"
	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// This file has the parts of the page that say why memory ran out.

const mostBudgets = 20

func accounts(stats gpumem.Stats) (section report.Section[[]report.Account]) {
	section.Note = "Each allocator that has memory or a limit, as it is now."
	for _, a := range stats.Allocators {
		if a.Reserved > 0 || a.Limit > 0 {
			name := a.Name
			if a.Kind != gpumem.GPU {
				name += " (" + a.Kind.String() + ")"
			}
			section.Content = append(section.Content, report.Account{Name: name, Reserved: a.Reserved, Limit: a.Limit, Breakdown: a.Breakdown})
		}
	}
	return section
}

func (h *handler) budgets() (section report.Section[[]report.Budget]) {
	dev, seen := (*core.Device)(h.dev), map[*core.Budget]bool{nil: true}
	for _, a := range dev.Allocators() {
		if b := a.Budget(); !seen[b] {
			seen[b] = true
			meter := b.Meter()
			section.Content = append(section.Content, report.Budget{Members: members(b, dev), Reserved: meter.Used(), Peak: meter.Peak(), Limit: meter.Limit()})
		}
	}
	slices.SortStableFunc(section.Content, func(a, b report.Budget) int { return cmp.Compare(b.Reserved, a.Reserved) })
	section.Note = "Each limit that allocators share, with what each of them has reserved."
	if all := len(section.Content); all > mostBudgets {
		section.Note, section.Content = fmt.Sprintf("The largest %d of %d.", mostBudgets, all), section.Content[:mostBudgets]
	}
	return section
}

// members stands in for the name that a budget lacks.
func members(b *core.Budget, here *core.Device) string {
	var parts []string
	for _, a := range b.Allocators() {
		name := "“" + a.Name() + "”"
		if a.Device() != here {
			name += " on " + a.Device().Info().Name()
		}
		parts = append(parts, name+" "+bytesize.Format(a.Reserved()))
	}
	return strings.Join(parts, ", ")
}

func (h *handler) failures() (section report.Section[[]report.Failure]) {
	for _, f := range (*core.Device)(h.dev).Failures() {
		public, _ := errors.AsType[*gpumem.OutOfMemoryError](f.OutOfMemory)
		section.Content = append(section.Content, report.Failure{
			When: f.Time.Format("Jan 2 15:04:05.000"), Where: f.Allocator, Size: f.Requested, Hit: report.Hit(public), Text: f.Error(),
			Stack: pageFrames(callsite.Frames(f.Stack)),
		})
	}
	section.Note = "The last refused requests, newest first, each with the figures of its moment."
	return section
}
