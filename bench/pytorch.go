package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// These sections run real models in PyTorch, on our pool and on both modes of its own allocator.
const (
	torchGroup   = "torch-"
	limitSection = torchGroup + "limit"
)

func init() {
	// The CPU's pace decides Llama's time and varies more than the GPU's, so Llama has the most rounds.
	registerTorch(torchGroup+"bert", modelSection("BERT-large on 16 batches", "bert", fields{"batches": 16}, 1))
	registerTorch(torchGroup+"llama", modelSection("Llama 1B generating", "llama", fields{"batches": 3, "new_tokens": 6}, 3))
	registerTorch(torchGroup+"gpt2", modelSection("8 training steps of GPT-2", "gpt2", fields{"batches": 8}, 2))
	registerTorch(torchGroup+"resnet", modelSection("6 training steps of ResNet-50", "resnet", fields{"batches": 6}, 2))
	registerTorch(torchGroup+"empty", benchTorchEmpty)
	registerTorch(torchGroup+"server", benchTorchServer)
	registerTorch(limitSection, benchTorchLimit)
	registerTorch(torchGroup+"graphs", benchTorchGraphs)
	registerTorch(torchGroup+"load", benchTorchLoad)
}

func inTorchGroup(section string) bool { return strings.HasPrefix(section, torchGroup) }

func registerTorch(name string, run func(*bench, *lineup) error) {
	register(name, func(b *bench) error {
		if b.torchDevice == "" {
			b.add(row{Name: "Section " + name, Verdict: notMeasured, Note: "it needs a GPU and peers"})
			return nil
		}
		if later := b.Sections[slices.Index(b.Sections, name)+1:]; !slices.ContainsFunc(later, inTorchGroup) {
			defer b.dismissLineup()
		}
		l, err := b.torchLineup()
		if err != nil {
			return err
		}
		if l.ours.unusable != nil {
			return l.ours.unusable
		}
		return run(b, l)
	})
}

// oddRounds has a middle one.
func oddRounds(count int) int { return count | 1 }

func modelSection(name, scenario string, arguments fields, roundsPerRun int) func(*bench, *lineup) error {
	return func(b *bench, l *lineup) error {
		o := contest{scenario: scenario, arguments: arguments, rounds: oddRounds(roundsPerRun * b.Runs)}.hold(l)
		b.addTimes(within, name, 1.01, o, o.standard, perPass)
		b.addMemory(name+": peak reserved", 1.01, o, o.expandable, peakBytes)
		b.add(resultsRow(name, o))
		return nil
	}
}

func benchTorchEmpty(b *bench, l *lineup) error {
	calls := b.scaled(10_000)
	o := contest{scenario: "empty", arguments: fields{"calls": calls}, rounds: oddRounds(6 * b.Runs)}.hold(l)
	b.addTimes(within, "torch.empty and its release", 1, o, o.standard, timeUnit{"ns", float64(calls)})
	return nil
}

func benchTorchServer(b *bench, l *lineup) error {
	const name, requests = "BERT-large on 8 threads and streams, 2 requests in flight", 32
	arguments := fields{"batches": requests, "threads": 8, "in_flight": 2}
	o := contest{scenario: "server", arguments: arguments, rounds: oddRounds(b.Runs)}.hold(l)
	leaner := o.leaner(peakBytes)
	b.addMemory(name+": peak reserved", 0.5, o, leaner, peakBytes)
	b.addTimes(within, name+": time over requests served", 1.01, o, leaner, timeUnit{"µs", 1e3 * requests})
	b.add(resultsRow(name, o))
	return nil
}

func benchTorchLimit(b *bench, l *lineup) error {
	const name = "BERT-large on 30 batches, limit 1.03x peak live"
	t := contest{scenario: "bert", arguments: fields{"batches": 30}, rounds: oddRounds(b.Runs / 2)}
	unlimited, err := l.expandable.ask("rehearse", t.rehearsal())
	if err != nil || unlimited.PeakLive == 0 {
		l.expandable.stop()
		return errors.Join(fmt.Errorf("%s gave no count of the live bytes", l.expandable.name), err)
	}
	t.limit = bytesize.RoundUp(unlimited.PeakLive*103/100, bytesize.GPUPage)
	o := t.hold(l)
	b.addTimes(within, name, 1, o, o.expandable, perPass)
	limit := mebibytes("the limit", t.limit)
	b.add(within(name+": peak reserved", 1, o.ours.memory(peakBytes, ownCount), limit))
	b.add(within(name+": peak reserved, by the driver's count", 0, o.ours.memory(peakBytes, driversCount), limit))
	b.add(resultsRow(name, o))
	return nil
}

func benchTorchGraphs(b *bench, l *lineup) error {
	const name = "Six graphs of Llama 1B in one pool"
	arguments := fields{"batches": []int{32, 16, 8, 4, 2, 1}, "tokens": 128}
	o := contest{scenario: "graphs", arguments: arguments, rounds: oddRounds(b.Runs)}.hold(l)
	b.addMemory(name+": reserved beyond the model", 1.1, o, o.leaner(bytesBeyondModel), bytesBeyondModel)
	b.addTimes(within, name+": a replay of each", 0, o, o.standard, perPass)
	b.add(resultsRow(name, o))
	return nil
}

func benchTorchLoad(b *bench, l *lineup) error {
	_, usualSize := llamaHeader(dtype.BFloat16, 1)
	file, err := writeLlama(b.Scale * 8 * bytesize.GiB / float64(usualSize))
	if err != nil {
		return err
	}
	defer file.remove()
	o := contest{scenario: "load", arguments: fields{"path": file.path}, rounds: oddRounds(b.Runs / 2)}.hold(l)
	name := fmt.Sprintf("load_file of a cached %v, ours against safetensors'", file)
	b.addTimes(faster, name, 8, o, o.standard, perPass)
	b.add(resultsRow(name, o))
	return nil
}
