package share

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

// BudgetStatus is a shared budget at one moment, in bytes.
type BudgetStatus struct {
	// Limit is 0 if the server keeps no budget.
	Limit int
	// Held is the sum of the members' grants.
	Held int
	// Members is in order of joining.
	Members []MemberStatus

	_ struct{}
}

// MemberStatus is one member of a [BudgetStatus].
type MemberStatus struct {
	// Name comes from the member's process, and may hold any characters.
	Name string
	// PID is 0 for a process in a PID namespace that the server does not see.
	PID       int
	Guarantee int
	// Held is its grant, which is at least what its allocators have reserved.
	Held int
	// Wanted is how much more it is waiting for, or 0.
	Wanted int
	// State is "running" until its first turn, and then "idle", "waking" (waiting for a turn), "in-turn" or "asleep". It is
	// "not-answering" for one that seems to be stopped, and "lost" for one that has no connection and may still have its
	// memory. More may be added.
	State string

	_ struct{}
}

// BudgetStatus describes the budget of [WithBudget]. It has no members once the server has closed.
func (s *Server) BudgetStatus() BudgetStatus {
	if s == nil || s.keeper == nil {
		return BudgetStatus{}
	}
	return s.keeper.statusNow()
}

func (k *keeper) statusNow() BudgetStatus {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.life.Err() != nil {
		return BudgetStatus{Limit: k.bytes}
	}
	return k.status()
}

// status needs the lock.
func (k *keeper) status() BudgetStatus {
	status := BudgetStatus{Limit: k.bytes, Held: k.bytes - k.ledger.Free()}
	for _, a := range k.accounts {
		m := MemberStatus{Name: a.name, PID: a.pid, Guarantee: a.Guarantee, Held: a.Held, State: stateNames[a.State]}
		m.Wanted, _ = a.Waiting()
		if a.Silent {
			m.State = "not-answering"
		}
		if a.Lost {
			m.State = "lost"
		}
		status.Members = append(status.Members, m)
	}
	return status
}

// describeHolders names the largest, for an error.
func (s BudgetStatus) describeHolders() string {
	const mostNamed = 8
	holders := slices.DeleteFunc(s.Members, func(m MemberStatus) bool { return m.Held == 0 })
	slices.SortStableFunc(holders, func(a, b MemberStatus) int { return b.Held - a.Held })
	var parts []string
	for _, m := range holders[:min(len(holders), mostNamed)] {
		parts = append(parts, fmt.Sprintf("%.80q holds %s (pid %d, %s)", m.Name, bytesize.Format(m.Held), m.PID, m.State))
	}
	if others := len(holders) - mostNamed; others > 0 {
		parts = append(parts, display.Count(others, "other member")+" the rest")
	}
	parts = append(parts, bytesize.Format(max(s.Limit-s.Held, 0))+" is free")
	return fmt.Sprintf("of the shared budget of %s, %s", bytesize.Format(s.Limit), strings.Join(parts, ", "))
}

// describeQueue continues describeHolders with why the asker may not have what is free. It needs the lock.
func (k *keeper) describeQueue(asker *account) string {
	other, lack := k.ledger.Ahead(&asker.Member)
	if a := k.byMember[other]; a != nil {
		return fmt.Sprintf(", and %.80q waits ahead for %s", a.name, bytesize.Format(lack))
	}
	return ""
}
