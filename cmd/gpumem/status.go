package main

import (
	"context"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

type statusCommand struct {
	serverFlags
	JSON bool `help:"Print JSON."`
}

// AfterApply runs once the flags have their values.
func (c *statusCommand) AfterApply() error { return checkTimeout(c.Timeout) }

func (c *statusCommand) Run(ctx context.Context, out io.Writer) error {
	status, err := c.ask(ctx, control.Request{Op: control.OpStatus})
	if err != nil {
		return err
	}
	if c.JSON {
		return printJSON(out, status)
	}
	line := display.Count(len(status.Models), "model") + " on " + display.Printable(status.Device)
	if status.ReservedBytes > 0 {
		line += ", " + bytesize.Format(status.ReservedBytes) + " reserved"
	}
	if status.LimitBytes > 0 {
		line += ", limit " + bytesize.Format(status.LimitBytes)
	}
	fmt.Fprintln(out, line)
	if err := printModels(out, status.Models); err != nil || status.BudgetBytes == 0 {
		return err
	}
	fmt.Fprintf(out, "\n%s, holding %s of a budget of %s\n", display.Count(len(status.Members), "member"),
		bytesize.Format(status.HeldBytes), bytesize.Format(status.BudgetBytes))
	return printMembers(out, status.Members)
}

func printMembers(out io.Writer, members []control.MemberStatus) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "MEMBER\tPID\tSTATE\tHOLDS\tGUARANTEE\tWAITS FOR")
	for _, m := range members {
		fmt.Fprintf(table, "%s\t%d\t%s\t%s\t%s\t%s\n", display.Printable(m.Name), m.PID, display.Printable(m.State),
			bytesize.Format(m.HeldBytes), sizeOrDash(m.GuaranteeBytes), sizeOrDash(m.WantedBytes))
	}
	return table.Flush()
}

func sizeOrDash(size int) string {
	if size == 0 {
		return "-"
	}
	return bytesize.Format(size)
}

func printModels(out io.Writer, models []control.ModelStatus) error {
	if len(models) == 0 {
		return nil
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "MODEL\tSTATE\tGENERATION\tCLIENTS\tSIZE\tRESERVED\tPATH")
	for _, m := range models {
		state, reserved := display.Printable(m.State), bytesize.Format(m.ReservedBytes)
		if m.WantedBytes > 0 {
			state += " for " + bytesize.Format(m.WantedBytes)
		}
		if m.OldBytes > 0 {
			reserved += " (" + bytesize.Format(m.OldBytes) + " old)"
		}
		fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%s\t%s\t%s\n", display.Printable(m.Name), state, m.Generation, m.Clients,
			bytesize.Format(m.Bytes), reserved, display.Printable(m.Path))
	}
	for _, m := range models {
		if m.Error != "" {
			fmt.Fprintln(table, display.Printable("the last load of "+m.Name+" failed: "+m.Error))
		}
	}
	return table.Flush()
}
