package report

// Member is a process's part in a shared budget.
type Member struct {
	Name, State             string
	PID                     int
	Held, Guarantee, Wanted int
	Budget                  int // the whole
}

// Bar is how much of the budget it holds.
func (m Member) Bar() string { return percent(min(m.Held, m.Budget), m.Budget) }

// InTrouble reports whether it holds up memory that it cannot be asked for.
func (m Member) InTrouble() bool { return m.State == "not-answering" || m.State == "lost" }

// Model is one that a server offers.
type Model struct {
	Name, State            string
	Generation             uint64
	Clients                int
	Size, Reserved, Wanted int
	Error                  string // of its last load
}
