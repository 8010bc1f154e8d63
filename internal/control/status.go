package control

// Status is a server at one moment, as both the protocol and gpumem status --json give it.
type Status struct {
	Device        string        `json:"device"`
	LimitBytes    int           `json:"limit_bytes"`
	ReservedBytes int           `json:"reserved_bytes"`
	Models        []ModelStatus `json:"models"`

	BudgetBytes int            `json:"budget_bytes"` // 0 if the server keeps no budget
	HeldBytes   int            `json:"held_bytes"`
	Members     []MemberStatus `json:"members"`
}

// MemberStatus is share.MemberStatus, with the names that the protocol gives its fields.
type MemberStatus struct {
	Name           string `json:"name"`
	PID            int    `json:"pid"`
	State          string `json:"state"`
	HeldBytes      int    `json:"held_bytes"`
	GuaranteeBytes int    `json:"guarantee_bytes"`
	WantedBytes    int    `json:"wanted_bytes"`
}

// ModelStatus is one model of a server.
type ModelStatus struct {
	Name       string `json:"name"`
	Path       string `json:"path,omitempty"`
	State      string `json:"state"`
	Generation uint64 `json:"generation"` // 0 if none is in service
	Tensors    int    `json:"tensors"`
	Bytes      int    `json:"bytes"`
	// ReservedBytes includes OldBytes, the generations that are out of service and that clients still hold.
	ReservedBytes int    `json:"reserved_bytes"`
	OldBytes      int    `json:"old_bytes"`
	WantedBytes   int    `json:"wanted_bytes"` // the room that it waits for
	Clients       int    `json:"clients"`
	Error         string `json:"error,omitempty"` // why its last load failed
}

// The states of a model. One that is being reloaded is Waiting or Loading, with its old generation in service.
const (
	Unloaded = "unloaded"
	Waiting  = "waiting"
	Loading  = "loading"
	Loaded   = "loaded"
	Removed  = "removed"
)
