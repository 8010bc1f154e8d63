// Package testmodel writes models in which every byte, the metadata and the config tell which version they belong to.
package testmodel

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/share"
)

// Page is the unit in which a served model takes memory.
const Page = 2 << 20

// Config is the config.json of the model that holds value.
func Config(value byte) string { return fmt.Sprintf("{\"value\": %d}\r\n", value) }

// Write puts a model of the tensors x and y in folder, and returns that. It is the largest that a server fits in so many
// pages. Any model that was there is replaced by renaming, so that a load under way can finish.
func Write(folder string, pages int, value byte) string {
	const alignment = 256
	size := pages*Page - 3*alignment
	header := fmt.Sprintf(`{"__metadata__":{"value":"%d"},"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},`+
		`"y":{"dtype":"U8","shape":[%d],"data_offsets":[1,%d]}}`, value, size-1, size)
	weights := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
	must.Do(os.MkdirAll(folder, 0o755))
	for name, data := range map[string][]byte{
		"model.safetensors": append(weights, bytes.Repeat([]byte{value}, size)...), "config.json": []byte(Config(value)),
	} {
		must.Do(os.WriteFile(filepath.Join(folder, "new"), data, 0o644))
		must.Do(os.Rename(filepath.Join(folder, "new"), filepath.Join(folder, name)))
	}
	return folder
}

// Check returns an error unless m is the whole model that holds value.
func Check(ctx context.Context, s *gpumem.Stream, m share.Model, value byte) error {
	if len(m.Tensors) != 2 || string(m.Config) != Config(value) || m.Metadata["value"] != fmt.Sprint(value) {
		return fmt.Errorf("want the model of %d, got %d tensors, the config %q and the metadata %v", value, len(m.Tensors), m.Config, m.Metadata)
	}
	for name, t := range m.Tensors {
		data, err := testdev.ReadAll(ctx, s, t.Buffer())
		if err != nil {
			return err
		}
		if count := bytes.Count(data, []byte{value}); count != len(data) {
			return fmt.Errorf("only %d of the %d bytes of %s are %d", count, len(data), name, value)
		}
	}
	return nil
}
