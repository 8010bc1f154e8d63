package share

import (
	"errors"
	"fmt"
	"io"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/share/internal/ledger"
)

// The protocol between a keeper and its members, as docs/protocol.md gives it.
const (
	maxMemberName = 256
	maxMembers    = 1024

	opJoin = "join"

	// From a member. The keeper answers the first two by the same name.
	opBorrow  = "borrow"
	opHolders = "holders"
	opWant    = "want"
	opReturn  = "return"
	opState   = "state"
	opLeave   = "leave"

	// From the keeper. A member answers the first four by the same name.
	opSurvey   = "survey"
	opTrim     = "trim"
	opEvict    = "evict"
	opSleep    = "sleep"
	opStay     = "stay"
	opGrant    = "grant"
	opRoom     = "room"
	opStall    = "stall"
	opDeadlock = "deadlock"
)

var stateNames = [...]string{
	ledger.Running: "running", ledger.Idle: "idle", ledger.Waking: "waking", ledger.InTurn: "in-turn", ledger.Asleep: "asleep",
}

// budgetMessage is one frame, from either side.
type budgetMessage struct {
	Op    string   `json:"op,omitempty"`
	Error *refusal `json:"error,omitempty"`

	Step  int `json:"step,omitempty"`
	Limit int `json:"limit,omitempty"`

	Bytes     int    `json:"bytes,omitempty"`
	Total     int    `json:"total,omitempty"`
	Want      uint64 `json:"want,omitempty"`
	Gradual   bool   `json:"gradual,omitempty"`
	Last      bool   `json:"last,omitempty"`
	Refused   bool   `json:"refused,omitempty"`
	Free      int    `json:"free,omitempty"`
	Spare     int    `json:"spare,omitempty"`
	Sleepless int    `json:"sleepless,omitempty"`
	State     string `json:"state,omitempty"`
	Text      string `json:"text,omitempty"`
}

// receiveBudgetMessage waits for as long as the connection's deadline allows. No size in the result can overflow a sum.
func receiveBudgetMessage(from io.Reader) (m budgetMessage, err error) {
	if err := readFrame(from, maxHello, &m); err != nil {
		return m, err
	}
	return m, checkSizes(m.Op, m.Step, m.Limit, m.Bytes, m.Total, m.Free, m.Spare, m.Sleepless)
}

func checkSizes(op string, sizes ...int) error {
	for _, size := range sizes {
		if size < 0 || size > 4*core.MaxSize {
			return fmt.Errorf("%d is not a size, in a message %.64q", size, op)
		}
	}
	return nil
}

func checkMemberName(name string) error {
	switch {
	case name == "":
		return errors.New("the member has no name")
	case len(name) > maxMemberName:
		return fmt.Errorf("the member's name has %d bytes, and may have %d", len(name), maxMemberName)
	}
	return nil
}
