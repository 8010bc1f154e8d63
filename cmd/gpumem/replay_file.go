package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/internal/format/wholefile"
)

// checkPagePath fails before a long replay, and keeps the page from taking the place of the trace.
func (c *replayCommand) checkPagePath() error {
	if c.HTML == "" {
		return nil
	}
	if _, err := os.Stat(filepath.Dir(c.HTML)); err != nil {
		return c.errPage(err)
	}
	page, err := wholefile.Check(c.HTML)
	if err != nil {
		return c.errPage(err)
	}
	log, _ := os.Stat(c.File)
	if c.File == "-" {
		log, _ = os.Stdin.Stat()
	}
	if os.SameFile(page, log) {
		return c.errPage(errors.New("that is the trace itself; name another file"))
	}
	return nil
}

func (c *replayCommand) errPage(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("write the page to %s: %w", c.HTML, err)
}

func (c *replayCommand) writePage(ctx context.Context, page *report.Page) error {
	return c.errPage(wholefile.Writer{Program: "gpumem"}.Write(ctx, c.HTML, page.Write))
}
