package safetensors

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// The stems that Hugging Face's libraries give to weights.
const (
	transformersStem = "model" // accelerate's too
	diffusersStem    = "diffusion_pytorch_model"
	adapterStem      = "adapter_model"
)

// role is what a file is to its model. Of two forms of one model, the earlier is preferred.
type role int

const (
	indexRole    role = iota // STEM.safetensors.index[.VARIANT].json
	oldIndexRole             // STEM.safetensors.VARIANT.index.json, from older diffusers
	wholeRole                // STEM[.VARIANT].safetensors
	shardRole                // STEM[.VARIANT]-1-of-2.safetensors, or STEM-1-of-2.VARIANT.safetensors from older diffusers
)

var (
	indexPattern = regexp.MustCompile(`(?is)^(.+)\.safetensors(?:\.index(?:\.(.+))?|\.(.+)\.index)\.json$`)
	shardPattern = regexp.MustCompile(`(?is)^(.*)-(\d{1,9})(-of-(\d{1,9})(?:\.(.+))?\.safetensors)$`)
	// A count in a name that is no shard's, as in model_1_of_2.safetensors.
	countPattern = regexp.MustCompile(`(?i)\d[-_.]?of[-_.]?0*([2-9]|[1-9]\d)`)
	wholePattern = regexp.MustCompile(`(?is)^(.+)\.safetensors$`)
	// The variant starts with a letter, so that the end of "Llama-3.2-3B" is not taken for one.
	variantPattern = regexp.MustCompile(`(?s)^(.+)\.(\pL[^.]*)$`)
)

// fileName is what the name of an index or of a .safetensors file says.
type fileName struct {
	name          string
	role          role
	stem, variant string

	// for a shard
	number, total int
	before, after string // the text around the number
}

func parseFileName(name string) (n fileName, ok bool) {
	n.name = name
	var variant string
	if parts := indexPattern.FindStringSubmatch(name); parts != nil {
		n.stem, variant = parts[1], parts[2]
		if parts[3] != "" {
			n.role, variant = oldIndexRole, parts[3]
		}
	} else if parts := shardPattern.FindStringSubmatch(name); parts != nil {
		// Some models keep the extension in the stem: model.safetensors-00001-of-00002.safetensors.
		n.role, n.stem, variant = shardRole, strings.TrimSuffix(parts[1], ".safetensors"), parts[5]
		n.before, n.after = parts[1]+"-", parts[3]
		n.number, _ = strconv.Atoi(parts[2]) // Nine digits always fit.
		n.total, _ = strconv.Atoi(parts[4])
	} else if parts := wholePattern.FindStringSubmatch(name); parts != nil {
		n.role, n.stem = wholeRole, parts[1]
	} else {
		return n, false
	}
	if n.variant = variant; variant == "" {
		n.stem, n.variant = splitVariant(n.stem)
	}
	return n, true
}

func splitVariant(name string) (stem, variant string) {
	if stem, variant, _ = strings.Cut(name, "."); isStandardStem(stem) {
		return stem, variant
	}
	if parts := variantPattern.FindStringSubmatch(name); parts != nil {
		return parts[1], parts[2]
	}
	return name, ""
}

func isStandardStem(stem string) bool {
	return stem == transformersStem || stem == diffusersStem || stem == adapterStem
}

func (n fileName) isIndex() bool { return n.role <= oldIndexRole }

// isPart reports whether the name says that its model has more files. Some models count from 0 up to the total.
func (n fileName) isPart() bool { return n.role == shardRole && (n.total != 1 || n.number != 1) }

func (n fileName) sameModel(other fileName) bool {
	return n.stem == other.stem && n.variant == other.variant
}

// sameSeries reports whether both are shards whose names differ only in the number.
func (n fileName) sameSeries(other fileName) bool {
	return n.role == shardRole && other.role == shardRole && n.before == other.before && n.after == other.after
}

// sibling is the name of another shard of the series.
func (n fileName) sibling(number int) string {
	width := len(n.name) - len(n.before) - len(n.after)
	return fmt.Sprintf("%s%0*d%s", n.before, width, number, n.after)
}

// compareFileNames puts the preferred forms first, and each series of shards together and in order.
func compareFileNames(a, b fileName) int {
	return cmp.Or(cmp.Compare(a.role, b.role), cmp.Compare(a.before, b.before), cmp.Compare(a.after, b.after),
		cmp.Compare(a.number, b.number), cmp.Compare(a.name, b.name))
}

func hasSuffix(name, suffix string) bool { return strings.HasSuffix(strings.ToLower(name), suffix) }
