package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/measure"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

const benchRuns = 5

// benchLargest is the size that is pinned and copied where there is room for it.
var benchLargest = 256 * bytesize.MiB

type benchCommand struct {
	Device string `placeholder:"D" help:"cuda:N or host. The default is $$GPUMEM_DEVICE, else cuda:0, else host."`
	JSON   bool   `help:"Print JSON."`
}

type benchReport struct {
	Device  string        `json:"device"`
	Model   string        `json:"model"`
	Runs    int           `json:"runs"`
	Results []benchResult `json:"results"`
}

type benchResult struct {
	Name        string  `json:"name"`
	Bytes       int     `json:"bytes"`
	Nanos       float64 `json:"ns"`
	DriverCall  string  `json:"driver_call,omitempty"`
	DriverNanos float64 `json:"driver_ns,omitempty"`
}

func (c *benchCommand) Run(ctx context.Context, out io.Writer) (err error) {
	dev, err := gpumem.Open(c.Device)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	report := benchReport{Device: dev.Info().Name, Model: dev.Info().Model, Runs: benchRuns}
	if err := report.measure(ctx, dev); err != nil {
		return err
	}
	if c.JSON {
		return printJSON(out, report)
	}
	_, err = io.WriteString(out, report.String())
	return err
}

func (r *benchReport) measure(ctx context.Context, dev *gpumem.Device) error {
	largest, err := largestThatFits(dev)
	if err != nil {
		return err
	}
	timer, err := measure.NewTimer(dev, r.Runs, true) // It closes with the device.
	if err != nil {
		return err
	}
	times, err := timer.AllocAndFree(ctx, bytesize.MiB)
	if err != nil {
		return fmt.Errorf("measure allocation: %w", err)
	}
	r.add("allocate and free", bytesize.MiB, "cuMemAlloc", times)
	if times, err = timer.Pin(ctx, largest); err != nil {
		return fmt.Errorf("measure pinning: %w", err)
	}
	r.add("pin", largest, "cuMemHostAlloc", times)
	for _, size := range []int{64, 64 * bytesize.KiB, bytesize.MiB, largest} {
		copies, err := timer.Copy(ctx, size, size == largest)
		if err != nil {
			return fmt.Errorf("measure copies of %s: %w", bytesize.Format(size), err)
		}
		r.add("upload", size, "cuMemcpyHtoDAsync", copies.Upload)
		r.add("download", size, "cuMemcpyDtoHAsync", copies.Download)
		if size == largest {
			r.add("upload from pinned", size, "cuMemcpyHtoDAsync", copies.PinnedUpload)
		}
	}
	return nil
}

// largestThatFits leaves most memory to others, since the machine may be at work.
func largestThatFits(dev *gpumem.Device) (int, error) {
	free, err := dev.Available()
	size := benchLargest
	for total := hostmem.Total(); size > 2*bytesize.MiB && (size > free/4 || total > 0 && size > total/16); {
		size /= 2
	}
	return size, err
}

func (r *benchReport) add(name string, size int, driverCall string, times measure.Times) {
	result := benchResult{Name: name, Bytes: size, Nanos: times.Ours, DriverNanos: times.Driver}
	if times.Driver != 0 {
		result.DriverCall = driverCall
	}
	r.Results = append(r.Results, result)
}

func (r *benchReport) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%s: %s; medians of %d runs\n\n", r.Device, display.Printable(r.Model), r.Runs)
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprint(table, "operation\tsize\tgpumem")
	if r.Results[0].DriverCall != "" {
		fmt.Fprint(table, "\tdriver\tspeed-up\tdriver call")
	}
	for _, row := range r.Results {
		fmt.Fprintf(table, "\n%s\t%s\t%s", row.Name, bytesize.Format(row.Bytes), row.formatTime(row.Nanos))
		if row.DriverCall != "" {
			fmt.Fprintf(table, "\t%s\t%.2fx\t%s", row.formatTime(row.DriverNanos), row.DriverNanos/row.Nanos, row.DriverCall)
		}
	}
	fmt.Fprintln(table)
	table.Flush()
	return out.String()
}

// formatTime adds the bandwidth for a size that is large enough to dominate the time.
func (r benchResult) formatTime(nanoseconds float64) string {
	switch {
	case r.Bytes > bytesize.MiB:
		return fmt.Sprintf("%.1f ms (%.1f GB/s)", nanoseconds/1e6, float64(r.Bytes)/nanoseconds)
	case nanoseconds >= 1e3:
		return fmt.Sprintf("%.1f us", nanoseconds/1e3)
	}
	return fmt.Sprintf("%.0f ns", nanoseconds)
}
