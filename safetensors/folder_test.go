package safetensors_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

// layout makes files from words. "NAME=ab" holds the tensors a and b, and "NAME.json=X,Y" is an index that puts a in X
// and b in Y. A word with no "=" is an empty file.
func layout(words string) map[string][]byte {
	files := map[string][]byte{}
	for word := range strings.FieldsSeq(words) {
		switch name, content, found := strings.Cut(word, "="); {
		case !found:
			files[name] = nil
		case strings.HasSuffix(name, ".json"):
			weights := map[string]string{}
			for i, file := range strings.Split(content, ",") {
				weights[string(rune('a'+i))] = file
			}
			files[name] = must.Get(json.Marshal(map[string]any{"weight_map": weights}))
		default:
			var tensors []stored
			for _, tensor := range content {
				tensors = append(tensors, rawBytes(string(tensor), noise(2)))
			}
			files[name] = encode(tensors...)
		}
	}
	return files
}

// naming is one way to name an index and its shards.
type naming struct{ indexName, shardFormat string }

var (
	plain     = naming{indexName, "model-%05d-of-00002.safetensors"}
	fp16      = naming{"model.safetensors.index.fp16.json", "model.fp16-%05d-of-00002.safetensors"}
	oldFP16   = naming{"model.safetensors.fp16.index.json", "model-%05d-of-00002.fp16.safetensors"}
	diffusers = naming{"diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model-%05d-of-00002.safetensors"}
	namings   = map[naming]string{
		plain: "", diffusers: "", fp16: "fp16", oldFP16: "fp16",
		{"diffusion_pytorch_model.safetensors.fp16.index.json", "diffusion_pytorch_model-%05d-of-00002.fp16.safetensors"}: "fp16",
		{"model.8bit.v2.safetensors.index.json", "model.8bit.v2-%05d-of-00002.safetensors"}:                               "8bit.v2",
		{"Llama-3.2-3B.safetensors.index.json", "Llama-3.2-3B-%d-of-2.safetensors"}:                                       "",
		{indexName, "model.safetensors-%05d-of-000002.safetensors"}:                                                       "",
	}
)

func (n naming) shard(i int) string { return fmt.Sprintf(n.shardFormat, i) }
func (n naming) index() string      { return " " + n.indexName + "=" + n.shard(1) + "," + n.shard(2) }
func (n naming) first() string      { return " " + n.shard(1) + "=a" }
func (n naming) shards() string     { return n.first() + " " + n.shard(2) + "=b" }
func (n naming) all() string        { return n.index() + n.shards() }

// folderCase opens path in a folder of files. It wants either tensors and a note for each of says, or an error with all
// of says and not lacks.
type folderCase struct {
	files, path, variant string
	tensors              string
	says                 []string
	lacks                string
}

func says(parts ...string) []string { return parts }

// check tries the case on plain files, and on links to blobs as Hugging Face's cache has them.
func (c folderCase) check(t *testing.T) {
	t.Run("files", func(t *testing.T) { c.checkIn(t, folderOf(t, layout(c.files))) })
	t.Run("cache", func(t *testing.T) {
		snapshot, blobs := t.TempDir(), t.TempDir()
		for name, data := range layout(c.files) {
			blob, link := filepath.Join(blobs, fmt.Sprintf("%x", name)), filepath.Join(snapshot, name)
			must.Pass(t, errors.Join(os.WriteFile(blob, data, 0o666), os.MkdirAll(filepath.Dir(link), 0o777)))
			symlink(t, must.Get(filepath.Rel(filepath.Dir(link), blob)), link)
		}
		c.checkIn(t, snapshot)
	})
}

func (c folderCase) checkIn(t *testing.T, folder string) {
	t.Logf("%+v", c)
	m, err := safetensors.OpenWith(filepath.Join(folder, c.path), safetensors.WithVariant(c.variant))
	if c.tensors == "" {
		wantError(t, err, c.says...)
		if c.lacks != "" && strings.Contains(err.Error(), c.lacks) {
			t.Errorf("%v has %q", err, c.lacks)
		}
		if absent := strings.Contains(err.Error(), "is missing") || strings.Contains(err.Error(), "has no variant"); absent != errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%v wraps ErrNotExist: %t", err, !absent)
		}
		return
	}
	must.Pass(t, err)
	defer m.Close()
	var tensors string
	for info := range m.All() {
		tensors += info.Name
	}
	notes := m.Notes()
	if tensors != c.tensors || len(notes) != len(c.says) {
		t.Fatalf("got the tensors %q and the notes %q", tensors, notes)
	}
	for i, note := range notes {
		wantError(t, errors.New(note), c.says[i])
	}
}

func checkFolders(t *testing.T, cases []folderCase) {
	for _, c := range cases {
		c.check(t)
	}
}

func TestShardsInEveryNaming(t *testing.T) {
	for n, variant := range namings {
		missing := says("shard "+n.shard(2)+" is missing", "download it")
		checkFolders(t, []folderCase{
			{files: n.all(), tensors: "ab"},
			{files: n.all(), variant: variant, tensors: "ab"},
			{files: n.all(), path: n.indexName, variant: variant, tensors: "ab"},
			{files: n.all(), path: n.shard(2), tensors: "b", says: says(`part of a model; the model's index is "` + n.indexName)},
			{files: n.shards(), variant: variant, tensors: "ab", says: says("no index")},
			{files: n.index() + n.first(), says: missing, lacks: "The folder"},
			{files: n.index() + n.first(), path: n.indexName, says: missing, lacks: "stale"},
			{files: n.first(), says: missing},
			{files: n.index(), says: says(n.shard(1), "missing shards (2 of 2)")},
		})
	}
}

func TestFolderVariants(t *testing.T) {
	const three = "diffusion_pytorch_model.safetensors=p diffusion_pytorch_model.fp16.safetensors=h diffusion_pytorch_model.non_ema.safetensors=n"
	const two = "model.fp16.safetensors=h model.bf16.safetensors=g"
	checkFolders(t, []folderCase{
		{files: three, tensors: "p"},
		{files: three, variant: "non_ema", tensors: "n"},
		{files: three, variant: "bf\x1b16", says: says(`no variant "bf\x1b16"; it has "fp16", "non_ema"`)},
		{files: two, says: says(`several variants ("bf16", "fp16")`, "--variant")},
		{files: two, variant: "bf16", tensors: "g"},
		{files: two, path: "model.fp16.safetensors", variant: "bf16", says: says(`does not have the variant "bf16"`)},
		{files: "model.fp16.safetensors=h", tensors: "h"},
		{files: "model.safetensors=p", variant: "fp16", says: says("ask for none")},
		{files: "model.safetensors=p" + fp16.all(), tensors: "p"},
		{files: "model.safetensors=p" + oldFP16.all(), variant: "fp16", tensors: "ab"},
		{files: "model.safetensors=p" + fp16.index() + fp16.first(), variant: "fp16", says: says(fp16.shard(2), `also has "model.safetensors"`), lacks: "stale"},
		{files: plain.all() + " model.fp16.safetensors=h", tensors: "ab"},
		{files: plain.all() + " model.fp16.safetensors=h", variant: "fp16", tensors: "h"},
		{files: fp16.all() + oldFP16.all(), tensors: "ab", says: says(oldFP16.shard(1))},
		{files: fp16.index() + oldFP16.all(), says: says(fp16.shard(1), oldFP16.indexName)},
		// What downloading "*.json" and "*fp16*" leaves.
		{files: plain.index() + fp16.all(), says: says(plain.shard(1), `whole variants ("fp16")`), lacks: "stale"},
		{files: plain.index() + fp16.index() + fp16.first(), says: says(plain.shard(1)), lacks: "variant"},
		{files: "sd_1.0.safetensors=p sd_1.0.fp16.safetensors=h", variant: "fp16", tensors: "h", says: says(`"sd_1.0.safetensors"`)},
		{files: "sd_1.0.safetensors=p sd_1.5.safetensors=q", says: says("several files")},
	})
}

func TestStaleIndexes(t *testing.T) {
	const newer = " model-1-of-3.safetensors=a model-2-of-3.safetensors=b"
	stale := says("may be stale", `"model.safetensors"; give the path`)
	checkFolders(t, []folderCase{
		{files: plain.index() + " model.safetensors=ab", tensors: "ab", says: says(`is stale: its shards are gone, and "model.safetensors"`)},
		{files: oldFP16.index() + " model.fp16.safetensors=abc", tensors: "abc", says: says("is stale")},
		{files: plain.index() + " model.safetensors=ab", path: indexName, says: stale},
		{files: plain.index() + " model.safetensors=a", says: stale},
		{files: plain.index() + plain.first() + " model.safetensors=ab", says: stale},
		{files: plain.all() + " model.safetensors=abc", tensors: "ab", says: says(`"model.safetensors" is left out`)},
		{files: indexName + "=model.safetensors model.safetensors=a", tensors: "a"},
		{files: plain.index() + newer + " model-3-of-3.safetensors=c", says: says("may be stale", "model-1-of-3", "remove the index")},
		{files: newer + " model-3-of-3.safetensors=c", tensors: "abc", says: says("no index")},
		{files: plain.index() + newer + " model-3-of-3.safetensors=c" + diffusers.all(), says: says("may be stale"), lacks: "remove"},
		{files: plain.index() + newer, says: says("may be stale"), lacks: "remove"},
		{files: plain.index() + " consolidated.safetensors=ab", says: says(`also has "consolidated.safetensors"`), lacks: "stale"},
		{files: indexName + "=" + plain.shard(1) + plain.shards(), tensors: "a", says: says("only 1 of the 2 shards", plain.shard(2))},
	})
}

func TestShardsWithNoIndex(t *testing.T) {
	checkFolders(t, []folderCase{
		{files: "model-00001-of-00001.safetensors=a", tensors: "a"},
		{files: "model-00000-of-00001.safetensors=a", tensors: "a", says: says("no index")},
		{files: "m-2-of-999999999.safetensors=a", says: says("shard m-1-of-999999999.safetensors is missing", "999999998 of")},
		{files: "m-0-of-2.safetensors=a m-1-of-2.safetensors=b", says: says("do not show whether all are there")},
		{files: "m-1-of-1.safetensors=a m-2-of-1.safetensors=b", says: says("do not show whether all are there")},
		{files: "m-1-of-2.safetensors=a m-2-of-2.safetensors=a", says: says(`"a" is in both`)},
		{files: "m-1-of-2.safetensors=a m-2-of-2.safetensors", says: says("shard m-2-of-2.safetensors: it is truncated")},
		{files: plain.shards() + " model-1-of-3.safetensors=a", says: says("several models", "a folder of their own"), lacks: "give the path"},
		{files: plain.shards() + " model.safetensors=p", tensors: "p", says: says(plain.shard(1))},
		{files: plain.first(), path: plain.shard(1), tensors: "a", says: says("only part of a model")},
	})
}

func TestAdapterFolders(t *testing.T) {
	const adapter, leftOut = " adapter_config.json adapter_model.safetensors=l", `left out: "adapter_model.safetensors"`
	checkFolders(t, []folderCase{
		{files: adapter + " training_args.bin optimizer.pt", tensors: "l", says: says("is an adapter")},
		{files: adapter + " model.safetensors=p", path: "adapter_model.safetensors", tensors: "l", says: says("is an adapter")},
		{files: adapter + " pytorch_model.bin", tensors: "l", says: says("is an adapter", "pytorch_model.bin")},
		{files: adapter + " second/adapter_model.safetensors=m", tensors: "l", says: says("is an adapter", `"second"`)},
		{files: adapter + " model.safetensors=p", tensors: "p", says: says(leftOut)},
		{files: adapter + " model.fp16.safetensors=h", tensors: "h", says: says(leftOut)},
		{files: adapter + diffusers.all(), tensors: "ab", says: says(leftOut)},
		{files: adapter + plain.first(), says: says(plain.shard(2) + " is missing"), lacks: "adapter"},
	})
}

func TestFoldersOfModels(t *testing.T) {
	const pipeline = "model_index.json scheduler/scheduler_config.json tokenizer/vocab.json text_encoder/model.safetensors=t " +
		"text_encoder_2/model.fp16.safetensors=s unet/diffusion_pytorch_model.safetensors=u vae/diffusion_pytorch_model.safetensors=v"
	const parts = `"text_encoder", "text_encoder_2", "unet", "vae"`
	checkFolders(t, []folderCase{
		{files: pipeline, says: says("(" + parts + "); give the path of one")},
		{files: pipeline + " checker/pytorch_model.bin", variant: "fp16", says: says(parts, `other formats ("checker")`)},
		{files: pipeline, path: "unet", tensors: "u"},
		{files: pipeline + " lora.safetensors=l", tensors: "l", says: says(parts)},
		{files: pipeline + " ae.safetensors=v flux.safetensors=u", says: says("several files", parts)},
		{files: "unet/diffusion_pytorch_model.bin", says: says(`("unet") have only other formats`), lacks: "give the path"},
		{files: "tokenizer/vocab.json training_args.bin", says: says("no .safetensors file"), lacks: "("},
		{files: "refs/main blobs/0a snapshots/1f/unet/model.safetensors=u", says: says(fmt.Sprintf("(%q)", filepath.FromSlash("snapshots/1f/unet")))},
		{files: indexName + "=w/one.safetensors w/one.safetensors=a", tensors: "a"},
		{files: "model.safetensors=p model_1.safetensors=q optimizer.bin", tensors: "p", says: says(`left out: "model_1.safetensors"`)},
	})
}

func TestFoldersOfOtherNames(t *testing.T) {
	checkFolders(t, []folderCase{
		{files: "a.safetensors=a ._a.safetensors config.json", tensors: "a"},
		{files: "A.SafeTensors=a", tensors: "a"},
		{files: "model.safetensors=p pytorch_model.bin", tensors: "p"},
		{files: "unet.safetensors.index.json=y.safetensors x.safetensors=x y.safetensors=a", tensors: "a", says: says(`"x.safetensors"`)},
		{files: "u.net.safetensors.index.json=x.safetensors,y.safetensors x.safetensors=a y.safetensors=b", tensors: "ab"},
		{files: "a.safetensors b.safetensors", says: says("several files")},
		{files: "a.safetensors.index.json b.safetensors.index.json", says: says("several indexes")},
		{files: "pytorch_model.bin", says: says(`other formats ("pytorch_model.bin")`)},
		{says: says("no .safetensors file")},
	})
}

func TestLinkedFoldersAreListedAndLoopsEnd(t *testing.T) {
	root := t.TempDir()
	symlink(t, folderOf(t, layout("model.safetensors=a")), filepath.Join(root, "vae\u202e"))
	symlink(t, ".", filepath.Join(root, "loop"))
	_, err := safetensors.Open(root)
	wantError(t, err, `below ("vae\u202e"`)
}

func TestPartsWithOtherNames(t *testing.T) {
	for _, c := range []folderCase{
		{files: "model_00001-of-00002.safetensors=a", tensors: "a", says: says("may be only part")},
		{files: "model-00001-of-00010-fp16.safetensors=a", tensors: "a", says: says("may be only part")},
		{files: "w_1_of_2.safetensors=a w_2_of_2.safetensors=b", path: "w_1_of_2.safetensors", tensors: "a", says: says("may be only part")},
		{files: "model_0001_of_0001.safetensors=a", tensors: "a"},
		{files: "model.safetensors=a model.2.safetensors=b", tensors: "a", says: says(`left out: "model.2.safetensors"`)},
	} {
		c.check(t)
	}
}
