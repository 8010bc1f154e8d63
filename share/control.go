package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/gpumem/gpumem/internal/control"
)

func init() {
	control.WithCatalog = func(catalog control.Catalog) any {
		return ListenOption(func(s *listenSettings) { s.catalog = catalog })
	}
	control.StatusOf = func(server any) control.Status { return server.(*Server).status() }
	control.Ask = func(ctx context.Context, path string, r control.Request, patience time.Duration) (control.Status, error) {
		status, err := askOwner(ctx, path, r, patience)
		if refused, ok := errors.AsType[*refusal](err); ok && refused.Code != codeUnknownOp {
			return status, err // The server has said what was asked.
		}
		return status, fail(err, "%s at %q", r.Op, path)
	}
}

func (s *Server) status() control.Status {
	if s == nil || s.dev == nil {
		return control.Status{}
	}
	status, budget := s.catalog.Status(), s.BudgetStatus()
	status.Device, status.BudgetBytes, status.HeldBytes = s.dev.Info().Name(), budget.Limit, budget.Held
	for _, m := range budget.Members {
		status.Members = append(status.Members, control.MemberStatus{
			Name: m.Name, PID: m.PID, State: m.State, HeldBytes: m.Held, GuaranteeBytes: m.Guarantee, WantedBytes: m.Wanted,
		})
	}
	return status
}

func (c *session) sendStatus() error {
	status := c.server.status()
	for ; len(status.Models) > modelsPerFrame; status.Models = status.Models[modelsPerFrame:] {
		if err := c.link.send(reply{Status: &control.Status{Models: status.Models[:modelsPerFrame]}, More: true}); err != nil {
			return err
		}
	}
	return c.link.send(reply{Status: &status})
}

func (c *session) changeModels(r request) error {
	if c.user != os.Geteuid() {
		refused := &refusal{codeDenied, fmt.Sprintf("only the owner's user, %d, may change the models, and this is user %d", os.Geteuid(), c.user)}
		return errors.Join(refused, c.link.send(reply{Error: refused}))
	}
	if len(r.Model) > maxName || len(r.Path) > maxModelPath {
		return c.refuse(codeFailed, fmt.Errorf("a model's name may have %d bytes, and its path %d", maxName, maxModelPath))
	}
	return c.afterSlowWork(func(ctx context.Context) error {
		return c.server.catalog.Change(ctx, control.Request{Op: r.Op, Model: r.Model, Path: r.Path})
	}, c.sendStatus)
}

func askOwner(ctx context.Context, path string, r control.Request, patience time.Duration) (status control.Status, _ error) {
	if err := checkPlatform(); err != nil {
		return status, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(patience, func() { cancel(context.DeadlineExceeded) })
	defer silence.Stop()
	l, _, err := connect(ctx, path)
	if err == nil {
		defer l.Close()
		defer context.AfterFunc(ctx, func() { l.Close() })()
		status, err = exchangeForStatus(l, request{Op: r.Op, Model: r.Model, Path: r.Path}, func() { silence.Reset(patience) })
	}
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("the owner has not answered: %w", context.Cause(ctx))
	}
	return status, err
}

func exchangeForStatus(l link, r request, onFrame func()) (status control.Status, _ error) {
	if err := l.send(r); err != nil {
		return status, fmt.Errorf("%w: %w", ErrPeerGone, err)
	}
	models := []control.ModelStatus{}
	for more := true; more; onFrame() {
		f, err := l.receiveReply()
		if err != nil {
			return status, fmt.Errorf("%w: %w", ErrPeerGone, err)
		}
		closeAll(f.files)
		if f.Error != nil {
			return status, f.Error
		}
		status, more = *cmp.Or(f.Status, new(control.Status)), f.More
		models = append(models, status.Models...)
	}
	status.Models, status.Members = models, append([]control.MemberStatus{}, status.Members...) // JSON then has no null
	return status, nil
}
