package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/alecthomas/kong"
	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/modelsource"
	"github.com/gpumem/gpumem/safetensors"
)

type loadCommand struct {
	Device   string `placeholder:"D" help:"cuda:N or host. The default is $$GPUMEM_DEVICE, else cuda:0, else host."`
	DType    string `name:"dtype" placeholder:"T" help:"Convert the float32, float16 and bfloat16 tensors to T, which is one of those."`
	Checksum bool   `help:"Read each tensor back from the device and print its SHA-256."`
	JSON     bool   `help:"Print JSON."`
	Path     string `arg:"" help:"A .safetensors file, a model's folder, or its index: a path, or an http(s) URL. A folder's URL ends in a slash."`
	modelFlags
}

type loadReport struct {
	tensorsReport
	Notes []string     `json:"notes,omitempty"`
	Reads []readReport `json:"reads,omitempty"`
}

func (c *loadCommand) Run(ctx context.Context, out io.Writer, cli *kong.Context) error {
	floatType, err := modelsource.ParseDType(c.DType)
	if err != nil {
		return fmt.Errorf("--dtype: %w", err)
	}
	// Open the model first, so that a bad file fails before the slow start of CUDA.
	model, err := c.openModel(ctx, c.Path, cli.Stderr)
	if err != nil {
		return err
	}
	defer model.Close()
	dev, err := gpumem.Open(c.Device)
	if err != nil {
		return err
	}
	report, err := c.load(ctx, model.Model, dev, floatType, cli.Stderr)
	if err := errors.Join(err, dev.Close()); err != nil {
		return err
	}
	if c.JSON {
		return printJSON(out, report)
	}
	return report.printTable(out, summarizeReads(report.Reads))
}

func (c *loadCommand) load(ctx context.Context, model *safetensors.Model, dev *gpumem.Device, floatType dtype.Type, stderr io.Writer) (loadReport, error) {
	s, err := dev.NewStream()
	if err != nil {
		return loadReport{}, err
	}
	tensors, elapsed, reads, err := c.loadModel(ctx, model, s, dev.Allocator(gpumem.GPU), stderr, safetensors.WithDType(floatType))
	if err != nil {
		return loadReport{}, err
	}
	defer tensors.Free()
	report, err := describeTensors(ctx, s, slices.Sorted(maps.Keys(tensors)), tensors, c.Checksum)
	report.Seconds = elapsed.Seconds()
	// Report the stored shapes. Loading zeroes the extents of an empty tensor that are too large for a gpumem.Tensor.
	for i, row := range report.Tensors {
		info, _ := model.Lookup(row.Name)
		report.Tensors[i].Shape = info.Shape
	}
	return loadReport{report, model.Notes(), reads}, err
}

// loadModel loads a whole model, with a progress bar if stderr is a terminal.
func (f modelFlags) loadModel(ctx context.Context, model *safetensors.Model, s *gpumem.Stream, a *gpumem.Allocator, stderr io.Writer, opts ...safetensors.LoadOption) (safetensors.Tensors, time.Duration, []readReport, error) {
	// mpb draws only on a terminal.
	display := mpb.New(mpb.WithOutput(stderr), mpb.WithWidth(60))
	bar := display.AddBar(int64(model.Size()), mpb.BarRemoveOnComplete(),
		mpb.PrependDecorators(decor.Name("loading ")),
		mpb.AppendDecorators(decor.CountersKibiByte("% .1f / % .1f")))
	defer display.Wait()
	defer bar.Abort(true)
	var shown time.Time
	var reads []readReport
	keepReads := safetensors.WithReads(func(all []safetensors.FileRead) {
		for _, r := range all {
			reads = append(reads, readReport{r.File, string(r.Method), r.Reason, r.Bytes})
		}
	})
	start := time.Now()
	tensors, err := model.Load(ctx, s, a, append(slices.Concat(f.loadOptions(), opts), keepReads, safetensors.WithProgress(func(done, _ int) {
		// The bar has a goroutine of its own, and the load would wait for it at every piece.
		if time.Since(shown) > 50*time.Millisecond {
			shown = time.Now()
			bar.SetCurrent(int64(done))
		}
	}))...)
	return tensors, time.Since(start), reads, err
}
