package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

type infoCommand struct {
	JSON bool `help:"Print JSON."`
}

type infoReport struct {
	Devices []deviceReport `json:"devices"`
	// NoGPU says why no GPU is listed.
	NoGPU string `json:"no_gpu,omitempty"`
}

type deviceReport struct {
	Name           string          `json:"name"`
	Backend        string          `json:"backend"`
	Model          string          `json:"model"`
	UUID           string          `json:"uuid,omitempty"`
	DriverVersion  string          `json:"driver_version,omitempty"`
	MemoryBytes    int             `json:"memory_bytes"`
	AvailableBytes int             `json:"available_bytes"`
	Features       []featureReport `json:"features,omitempty"`
	Hostmap        *hostmapReport  `json:"hostmap,omitempty"`
	Error          string          `json:"error,omitempty"`
}

type featureReport struct {
	Name      string `json:"name"`
	Available bool   `json:"available"`
	Reason    string `json:"reason,omitempty"`
	Fix       string `json:"fix,omitempty"`
}

// Run reports all that it can before it fails for a broken driver or device.
func (c *infoCommand) Run(out io.Writer) error {
	devices, err := gpumem.Devices()
	errs := []error{err}
	var report infoReport
	for _, info := range devices {
		device := deviceReport{
			Name: info.Name, Backend: info.Backend, Model: info.Model, UUID: info.UUID,
			DriverVersion: info.DriverVersion, MemoryBytes: info.Memory,
		}
		if err := device.probe(); err != nil {
			device.Error = err.Error()
			errs = append(errs, err)
		}
		report.Devices = append(report.Devices, device)
	}
	if len(devices) == 1 {
		report.NoGPU = whyNoGPU()
	}
	if c.JSON {
		err = printJSON(out, report)
	} else {
		_, err = io.WriteString(out, report.String())
	}
	return errors.Join(append(errs, err)...)
}

func whyNoGPU() string {
	dev, err := gpumem.Open("cuda:0")
	if err != nil {
		return strings.TrimPrefix(err.Error(), "gpumem: ")
	}
	dev.Close()
	return ""
}

func (d *deviceReport) probe() error {
	dev, err := gpumem.Open(d.Name)
	if err != nil {
		return err
	}
	for _, name := range driver.Features() {
		feature := gpumem.Feature(name)
		d.Features = append(d.Features, describeFeature(feature, dev.Require(feature)))
	}
	if d.AvailableBytes, err = dev.Available(); err == nil {
		d.Hostmap = describeHostmap(dev)
	}
	return errors.Join(err, dev.Close())
}

func describeFeature(feature gpumem.Feature, err error) featureReport {
	report := featureReport{Name: string(feature), Available: err == nil}
	if unsupported, ok := errors.AsType[*gpumem.UnsupportedError](err); ok {
		report.Reason, report.Fix = unsupported.Reason, unsupported.Fix
	} else if err != nil {
		report.Reason = err.Error()
	}
	return report
}

func (r infoReport) String() string {
	var sections []string
	for _, device := range r.Devices {
		sections = append(sections, device.String())
	}
	if r.NoGPU != "" {
		sections = append(sections, "No GPU: "+display.Printable(r.NoGPU)+"\n")
	}
	return strings.Join(sections, "\n")
}

func (d *deviceReport) String() string {
	var out strings.Builder
	width := len("memory")
	if d.Hostmap != nil {
		width = len("hostmap")
	}
	for _, feature := range d.Features {
		width = max(width, len(feature.Name))
	}
	row := func(label, text string) {
		if text != "" {
			fmt.Fprintf(&out, "  %-*s  %s\n", width, label, display.Printable(text))
		}
	}
	fmt.Fprintf(&out, "%s: %s\n", d.Name, display.Printable(cmp.Or(d.Model, d.Backend)))
	row("uuid", d.UUID)
	row("driver", d.DriverVersion)
	if d.Error == "" {
		row("memory", fmt.Sprintf("%s, of which %s is free", bytesize.Format(d.MemoryBytes), bytesize.Format(d.AvailableBytes)))
	}
	row("error", d.Error)
	for _, feature := range d.Features {
		if feature.Available {
			row(feature.Name, "available")
			continue
		}
		row(feature.Name, "not available: "+feature.Reason)
		if feature.Fix != "" {
			row("", "fix: "+feature.Fix)
		}
	}
	d.Hostmap.print(row)
	return out.String()
}
