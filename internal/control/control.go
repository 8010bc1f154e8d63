// Package control is what the gpumem command and package observe need from package share beyond its API: models that load on
// demand, requests that change them, and a server's status. Package share sets the functions, which keeps them out of its API.
package control

import (
	"context"
	"time"
)

// DefaultModel is the one that a client gets if it names none.
const DefaultModel = "default"

// MaxConfig is the most bytes that a model's config may have.
const MaxConfig = 4 << 20

// The requests that need no device.
const (
	OpStatus = "status"
	OpAdd    = "add"
	OpRemove = "remove"
	OpReload = "reload"
)

// Request asks for a server's status, or changes its models.
type Request struct{ Op, Model, Path string }

// Catalog decides which models a server offers, and publishes them there. Any goroutine may call it.
type Catalog interface {
	// Names lists the models on offer, loaded or not, in order.
	Names() []string
	// Metadata is that of a model on offer.
	Metadata(model string) (metadata map[string]string, offered bool)
	// Use returns once the model is published, and counts the caller as its client until done.
	Use(ctx context.Context, model string) (done func(), err error)
	// Change carries out a request from the owner's user.
	Change(ctx context.Context, r Request) error
	// Status leaves out the device and the shared budget.
	Status() Status
}

var (
	// WithCatalog returns a share.ListenOption.
	WithCatalog func(Catalog) any
	// StatusOf takes a *share.Server. The status of a nil or zero one is empty.
	StatusOf func(server any) Status
	// Ask sends one request to the server at socket, and returns its status afterwards. It gives up with
	// [context.DeadlineExceeded] if the server is silent for patience.
	Ask func(ctx context.Context, socket string, r Request, patience time.Duration) (Status, error)
)
