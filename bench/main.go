// Bench measures gpumem against its targets, with the peers in the same run, and prints a Markdown table.
//
//	go run ./bench [SECTION...]
//
// Each section is a file that calls register, and "torch" stands for all that begin with "torch-". Peers need an
// NVIDIA GPU, g++, the CUDA headers and PyTorch; a row whose peer is missing says so, and the others still run. The
// torch sections also need transformers, torchvision, safetensors and $GPUMEM_LIBRARY. The exit status is 1 if a
// measurement failed, and does not depend on whether targets were met.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
)

type options struct {
	Sections      []string `arg:"" optional:"" help:"Any of ${sections}, or torch for every torch-*. The default is all."`
	Device        string   `help:"The device to measure. The default is $$GPUMEM_DEVICE, else the first GPU, else the host."`
	Runs          int      `default:"5" help:"Timed runs behind each median."`
	Scale         float64  `default:"1" help:"Multiplies the length or size of generated workloads. Targets are meant for 1."`
	Traces        []string `type:"path" sep:"none" placeholder:"PATH" help:"A further RMM log, or a folder of them. May be repeated."`
	BuiltinTraces bool     `default:"true" negatable:"" help:"Replay the traces of bench/traces."`
	Peers         bool     `default:"true" negatable:"" help:"Measure the peers too, on a GPU."`
	Python        string   `default:"python3" help:"The interpreter whose PyTorch is the peer."`
	Baseline      string   `type:"existingfile" placeholder:"PROGRAM" help:"Another build of this program, for the baseline section to compare the warm path with."`
	JSON          string   `name:"json" type:"path" placeholder:"FILE" help:"Also write the rows here."`
	Chart         string   `type:"path" placeholder:"FILE" help:"Also draw the speed-ups here, as SVG."`
	CPUProfile    string   `name:"cpuprofile" type:"path" placeholder:"FILE" help:"Write a CPU profile of our side here."`
}

// section is a group of rows. It reports a failed measurement in its row, and returns an error only if it cannot go on.
type section struct {
	run   func(*bench) error
	peers []peerSpec
}

var sections = map[string]section{}

// register adds a section, and names the peers that must be compiled before anything is timed.
func register(name string, run func(*bench) error, peers ...peerSpec) {
	sections[name] = section{run, peers}
}

// bench is what a section works with.
type bench struct {
	options
	dev     *gpumem.Device
	peers   map[peerSpec]*peer
	report  *report
	section string
	traces  []namedTrace // read on first use

	torchDevice string  // where PyTorch runs its models, or "" if nowhere
	lineup      *lineup // started on first use
}

func main() {
	beSecondRank()
	beTwin()
	beJobProcess()
	beVictim()
	if err := run(os.Args[1:], os.Stdout, os.Stderr); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func parseOptions(args []string) (options, error) {
	var o options
	names := slices.Sorted(maps.Keys(sections))
	parser := kong.Must(&o, kong.Name("bench"), kong.Vars{"sections": strings.Join(names, ", ")},
		kong.Description("Measure gpumem against its targets and its peers."))
	if _, err := parser.Parse(args); err != nil {
		return o, err
	}
	if at := slices.Index(o.Sections, "torch"); at >= 0 {
		group := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !inTorchGroup(name) })
		o.Sections = slices.Replace(o.Sections, at, at+1, group...)
	}
	for _, name := range o.Sections {
		if !slices.Contains(names, name) {
			return o, fmt.Errorf("no section named %q; choose from %s", name, strings.Join(names, ", "))
		}
	}
	if len(o.Sections) == 0 {
		o.Sections = names
	}
	if o.Runs < 1 {
		return o, fmt.Errorf("--runs is %d; it must be at least 1", o.Runs)
	}
	if !(o.Scale > 0 && o.Scale <= 100) {
		return o, fmt.Errorf("--scale is %g; it must be above 0 and at most 100", o.Scale)
	}
	return o, nil
}

func run(args []string, stdout, stderr io.Writer) (err error) {
	o, err := parseOptions(args)
	if err != nil {
		return err
	}
	dev, err := gpumem.Open(o.Device)
	if err != nil {
		return err
	}
	b := &bench{options: o, dev: dev, peers: map[peerSpec]*peer{}}
	defer func() { err = errors.Join(err, b.close()) }()
	if b.Peers && b.onGPU() {
		b.torchDevice = dev.Info().Name
	}
	b.report = newReport(stdout, b.hardware(b.preparePeers(stderr)))
	if err := withProfile(o.CPUProfile, func() { b.runSections(stderr) }); err != nil {
		return err
	}
	return errors.Join(b.report.finish(), b.writeJSON(), b.writeChart())
}

// preparePeers compiles what the chosen sections need, and returns PyTorch's version if it is there.
func (b *bench) preparePeers(progress io.Writer) string {
	_, ordinal, _ := strings.Cut(b.dev.Info().Name, ":")
	for _, name := range b.Sections {
		for _, spec := range sections[name].peers {
			b.peers[spec] = &peer{peerSpec: spec, ordinal: ordinal, unavailable: errNoPeers}
		}
	}
	if !b.Peers || !b.onGPU() || len(b.peers) == 0 && !slices.ContainsFunc(b.Sections, inTorchGroup) {
		return ""
	}
	defer timed(progress, "compiling peers")()
	tools := findToolchain(b.Python)
	tools.buildAll(slices.Collect(maps.Values(b.peers)))
	return tools.torchVersion
}

func (b *bench) runSections(progress io.Writer) {
	var times strings.Builder // held back, so as not to break up the table on a terminal
	for _, b.section = range b.Sections {
		runtime.GC() // one section's garbage is not collected on the next one's time
		done := timed(&times, b.section)
		if err := sections[b.section].run(b); err != nil {
			b.add(newRow("Section "+b.section, failed(us, err), nil))
		}
		done()
	}
	fmt.Fprint(progress, "\n", times.String())
}

func timed(progress io.Writer, what string) (done func()) {
	start := time.Now()
	return func() { fmt.Fprintf(progress, "%s took %.1f s\n", what, time.Since(start).Seconds()) }
}

func withProfile(path string, work func()) error {
	if path == "" {
		work()
		return nil
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	if err = pprof.StartCPUProfile(file); err == nil {
		work()
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}

func (b *bench) add(r row) {
	r.Section = b.section
	b.report.add(r)
}

func (b *bench) onGPU() bool { return (*core.Device)(b.dev).Info().CUDA }

func (b *bench) scaled(n int) int { return max(1, int(float64(n)*b.Scale)) }

func (b *bench) hardware(torchVersion string) string {
	info := b.dev.Info()
	parts := []string{"The host device, which is no GPU"}
	if b.onGPU() {
		parts = []string{fmt.Sprintf("%s (%s), CUDA driver %s", info.Model, info.Name, info.DriverVersion)}
	}
	cpu := runtime.GOARCH
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo") // only Linux has it
	if model := regexp.MustCompile(`model name\s*: (.+)`).FindSubmatch(cpuinfo); model != nil {
		cpu = string(model[1])
	}
	parts = append(parts, fmt.Sprintf("%d CPUs (%s)", runtime.GOMAXPROCS(0), cpu), runtime.Version())
	if torchVersion != "" {
		parts = append(parts, "PyTorch "+torchVersion)
	}
	parts = append(parts, fmt.Sprintf("medians of %d runs", b.Runs))
	if b.Scale != 1 {
		parts = append(parts, fmt.Sprintf("scale %g", b.Scale))
	}
	return strings.Join(parts, "; ") + "."
}

func (b *bench) writeJSON() error {
	if b.JSON == "" {
		return nil
	}
	text, err := json.MarshalIndent(b.report, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(b.JSON, append(text, '\n'), 0o666)
}

func (b *bench) writeChart() error {
	if b.Chart == "" {
		return nil
	}
	return os.WriteFile(b.Chart, []byte(b.report.chart()), 0o666)
}

func (b *bench) close() error {
	for _, p := range b.peers {
		p.stop()
	}
	b.dismissLineup()
	return b.dev.Close()
}
