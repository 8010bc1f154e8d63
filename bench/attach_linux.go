package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/safetensors"
	"github.com/gpumem/gpumem/share"
)

func init() { register("attach", benchAttach) }

//go:embed peer/attach.py
var attachScript string

func benchAttach(b *bench) error {
	measurePeer, stopPeer := b.startLoadFile()
	defer stopPeer()
	file, err := writeLlama(b.Scale)
	if err != nil {
		return err
	}
	defer file.remove()
	peer := measurePeer(file.path)

	s, err := b.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	// Reserved at once, with room for alignment, as gpumem serve does.
	pool, err := b.dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", Shareable: true, Reserve: file.size + bytesize.MiB})
	if err != nil {
		return err
	}
	defer pool.Close()
	socket := filepath.Join(filepath.Dir(file.path), "socket")
	server, err := share.Listen(b.dev, socket)
	if err != nil {
		return err
	}
	defer server.Close()
	l := modelLoader{context.Background(), s, file.path, b.Runs}
	if err := l.publish(pool, server); err != nil {
		return err
	}

	if b.onGPU() || b.python(l.ctx, "import torch, safetensors.torch, gpumem").Run() == nil {
		b.addPythonAttach(l.ctx, socket, file, peer)
	}
	b.add(newRow(fmt.Sprintf("Attach to a served %v from Go, in the owner's process", file), l.attachFromGo(socket), nil))
	return nil
}

func (l modelLoader) publish(pool *gpumem.Allocator, server *share.Server) error {
	tensors, err := l.load(pool)
	if err != nil {
		return err
	}
	defer tensors.Free()
	for name, t := range tensors {
		if err := server.Publish(l.ctx, name, t); err != nil {
			return err
		}
	}
	return nil
}

func (l modelLoader) attachFromGo(socket string) figure {
	return l.median(func() (float64, error) {
		start := clock()
		client, err := share.Attach(l.ctx, l.stream.Device(), socket)
		if err != nil {
			return 0, err
		}
		defer client.Close()
		tensors, err := client.TakeAll(l.ctx)
		if err != nil {
			return 0, err
		}
		elapsed := clock() - start
		return elapsed, errors.Join(l.verify(tensors), l.stream.Sync(l.ctx), safetensors.Tensors(tensors).Free())
	})
}

func (b *bench) addPythonAttach(ctx context.Context, socket string, file llamaFile, peer figure) {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	var result struct {
		First       float64
		Nanoseconds []float64
		Taken       int
	}
	var stderr strings.Builder
	cmd := b.python(ctx, attachScript, b.dev.Info().Name, strconv.Itoa(b.Runs), socket, file.path)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(output, &result)
	}
	name := fmt.Sprintf("Attach to a served %v, up to PyTorch tensors", file)
	if err != nil {
		b.add(faster(name, 20, failed(us, fmt.Errorf("%w\n%.1000s", err, stderr.String())), peer))
		return
	}
	r := faster(name, 20, milliseconds(us, result.Nanoseconds), peer)
	r.Note = fmt.Sprintf("a process's first attach took %.1f ms", result.First/1e6)
	b.add(r)
	if b.onGPU() {
		// Page tables take a little; a copy would take all of it.
		bound := float64(max(file.size/100/bytesize.MiB, 4))
		b.add(atMost("GPU memory that attaching takes", bound, mebibytes(us, result.Taken)))
	}
}
