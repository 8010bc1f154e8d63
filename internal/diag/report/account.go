package report

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const mostAccounts = 20

// Account is what one allocator's reserved bytes are doing.
type Account struct {
	Name            string
	Reserved, Limit int
	gpumem.Breakdown
}

// Budget is a limit that allocators share.
type Budget struct {
	Members               string
	Reserved, Peak, Limit int
}

// Failure is a request that was refused for lack of memory.
type Failure struct {
	When, Where string
	Size        int
	// Hit is what it ran into, and Text the whole story.
	Hit, Text string
	Stack     []Frame // innermost first; may be empty
}

// Frames is as much of the stack as is shown.
func (f Failure) Frames() []Frame { return f.Stack[:min(len(f.Stack), mostFrames)] }

// Bar is how full the budget is.
func (b Budget) Bar() string { return percent(min(b.Reserved, b.Limit), b.Limit) }

type share struct {
	Class, X, Width string
	Size            int
}

// Shares is the parts in the order of the table's columns.
func (a Account) Shares() any {
	shares := []share{
		{Class: "used", Size: a.InUse}, {Class: "pending", Size: a.Pending}, {Class: "graphs", Size: a.Graphs},
		{Class: "retired", Size: a.Retired}, {Class: "swing", Size: a.Rounding}, {Class: "free", Size: a.Free},
	}
	before := 0
	for i, s := range shares {
		shares[i].X, shares[i].Width = percent(before, a.Reserved), percent(s.Size, a.Reserved)
		before += s.Size
	}
	return shares
}

// AccountRows is the largest accounts, and then the sum of the rest, for the template.
func (p *Page) AccountRows() []Account {
	rows := slices.SortedStableFunc(slices.Values(p.Accounts.Content), func(a, b Account) int { return cmp.Compare(b.Reserved, a.Reserved) })
	if len(rows) <= mostAccounts+1 {
		return rows
	}
	rest := Account{Name: "(" + Count(len(rows)-mostAccounts) + " others)", Limit: -1}
	for _, a := range rows[mostAccounts:] {
		rest.Reserved, rest.InUse, rest.Pending, rest.Graphs = rest.Reserved+a.Reserved, rest.InUse+a.InUse, rest.Pending+a.Pending, rest.Graphs+a.Graphs
		rest.Retired, rest.Rounding, rest.Free = rest.Retired+a.Retired, rest.Rounding+a.Rounding, rest.Free+a.Free
	}
	return append(rows[:mostAccounts], rest)
}

// Hit names what a request ran into.
func Hit(e *gpumem.OutOfMemoryError) string {
	switch {
	case e.Bound == gpumem.BoundLimit:
		return "its limit of " + bytesize.Format(e.Limit)
	case e.Bound == gpumem.BoundBudget:
		return "its budget of " + bytesize.Format(e.BudgetLimit)
	case e.DeviceFree >= 0:
		return "the device"
	}
	return "the system or its resource"
}
