package share

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/internal/control"
)

// defaultModel is the model for a client that names none. It is "" for the tensors that are published one by one.
func (s *Server) defaultModel() (string, *refusal) {
	s.mu.Lock()
	oneByOne := s.serial > 0
	s.mu.Unlock()
	if oneByOne {
		return "", nil
	}
	switch names := s.catalog.Names(); {
	case len(names) == 1:
		return names[0], nil
	case slices.Contains(names, control.DefaultModel):
		return control.DefaultModel, nil
	case len(names) > 0:
		return "", &refusal{codeNotFound, fmt.Sprintf("the owner has %s; name one when you attach, as with gpumem attach --model", listModels(names))}
	case s.settings.catalog != nil:
		return "", &refusal{codeNotFound, "the owner has no model; gpumem add gives it one"}
	}
	return "", nil
}

func (s *Server) noSuchModel(model string) *refusal {
	return &refusal{codeNotFound, fmt.Sprintf("the model %.200q is not published; the owner has %s", model, listModels(s.catalog.Names()))}
}

func listModels(names []string) string {
	const most = 10
	var quoted []string
	for _, name := range names[:min(len(names), most)] {
		quoted = append(quoted, fmt.Sprintf("%.200q", name))
	}
	switch {
	case len(names) == 0:
		return "no model"
	case len(names) == 1:
		return "the model " + quoted[0]
	case len(names) > most:
		quoted = append(quoted, fmt.Sprintf("and %d more", len(names)-most))
	}
	return "the models " + strings.Join(quoted, ", ")
}

// chooseModel answers a hello. With no default it still succeeds, since not every client comes for tensors.
func (c *session) chooseModel(named string) (greeting reply, refused *refusal) {
	greeting, model := c.server.greeting(), named
	if named == "" {
		model, _ = c.server.defaultModel()
	}
	metadata, offered := c.server.catalog.Metadata(model)
	switch {
	case offered:
		c.model, greeting.Model, greeting.Metadata = model, model, metadata
		if _, err := encodeFrame(greeting); err != nil {
			greeting.Metadata = nil // The model has not been loaded yet, and its first take will say why it cannot be.
		}
	case named != "":
		refused = c.server.noSuchModel(named)
	}
	return greeting, refused
}

// withModel runs answer once the connection's model, if it has one, is published.
func (c *session) withModel(answer func() error) error {
	if c.model == "" {
		var refused *refusal
		if c.model, refused = c.server.defaultModel(); refused != nil {
			return c.link.send(reply{Error: refused})
		}
	}
	if c.model == "" {
		return answer()
	}
	// The catalog is asked every time, because the model may have been removed and added again.
	return c.afterSlowWork(func(ctx context.Context) error {
		done, err := c.server.catalog.Use(ctx, c.model)
		if err == nil {
			c.leaveModel()
			c.leaveModel = done
		}
		return err
	}, answer)
}
