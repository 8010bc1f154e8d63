package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap"
)

type hostmapReport struct {
	Path     string `json:"path,omitempty"`
	Reason   string `json:"reason,omitempty"`
	NUMANode int    `json:"numa_node"`
	CPUs     []int  `json:"cpus,omitempty"`
	Error    string `json:"error,omitempty"`
}

func describeHostmap(dev *gpumem.Device) *hostmapReport {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	near, nearErr := hostmap.Nearest(dev)
	report := &hostmapReport{NUMANode: near.Node, CPUs: near.CPUs}
	a, err := hostmap.New(ctx, dev, hostmap.Config{})
	if err == nil {
		report.Path, report.Reason = a.Path().String(), a.Reason()
		err = a.Close()
	}
	if err = errors.Join(err, nearErr); err != nil {
		report.Error = err.Error()
	}
	return report
}

// print writes the report through row, which must skip empty text.
func (r *hostmapReport) print(row func(label, text string)) {
	if r == nil {
		return
	}
	row("hostmap", r.Path)
	row("", r.Reason)
	if r.Error != "" {
		row("hostmap", "failed: "+strings.TrimPrefix(r.Error, "gpumem: hostmap "))
	}
	if len(r.CPUs) > 0 {
		row("nearest", fmt.Sprintf("NUMA node %d, CPUs %s", r.NUMANode, cpuList(r.CPUs)))
	}
}

// cpuList writes rising numbers as taskset reads them: "0-3,8".
func cpuList(cpus []int) string {
	var runs []string
	for first, next := 0, 1; next <= len(cpus); next++ {
		if next < len(cpus) && cpus[next] == cpus[next-1]+1 {
			continue
		}
		run := fmt.Sprint(cpus[first])
		if next-first > 1 {
			run += fmt.Sprint("-", cpus[next-1])
		}
		runs, first = append(runs, run), next
	}
	return strings.Join(runs, ",")
}
