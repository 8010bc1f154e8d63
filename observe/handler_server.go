package observe

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// This file has the parts of the page that show a server.

const mostServerRows = 100

func memberRows(status control.Status) (section report.Section[[]report.Member]) {
	section.Note = fmt.Sprintf("The members hold %s of %s. The other sections show this process alone.",
		bytesize.Format(status.HeldBytes), bytesize.Format(status.BudgetBytes))
	for _, m := range status.Members {
		section.Content = append(section.Content, report.Member{
			Name: m.Name, State: m.State, PID: m.PID, Held: m.HeldBytes, Guarantee: m.GuaranteeBytes, Wanted: m.WantedBytes, Budget: status.BudgetBytes,
		})
	}
	return keepLargest(section, func(m report.Member) int { return m.Held + m.Wanted })
}

func modelRows(status control.Status) (section report.Section[[]report.Model]) {
	section.Note = "What the server offers to other processes."
	for _, m := range status.Models {
		section.Content = append(section.Content, report.Model{
			Name: m.Name, State: m.State, Generation: m.Generation, Clients: m.Clients,
			Size: m.Bytes, Reserved: m.ReservedBytes, Wanted: m.WantedBytes, Error: m.Error,
		})
	}
	return keepLargest(section, func(m report.Model) int { return m.Reserved + m.Wanted })
}

func keepLargest[Row any](section report.Section[[]Row], size func(Row) int) report.Section[[]Row] {
	if all := len(section.Content); all > mostServerRows {
		slices.SortStableFunc(section.Content, func(a, b Row) int { return cmp.Compare(size(b), size(a)) })
		section.Note += fmt.Sprintf(" These are the largest %d of %d.", mostServerRows, all)
		section.Content = section.Content[:mostServerRows]
	}
	return section
}
