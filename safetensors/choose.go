package safetensors

import (
	"errors"
	"fmt"
	"slices"
)

const askForVariant = "choose one with --variant or WithVariant"

// choose finds the folder's model. It never guesses among equals.
func (f *folder) choose(variant string) (source, error) {
	if len(f.sources) == 0 {
		return source{}, f.explainEmpty()
	}
	best := f.sources
	if variant != "" {
		if best = only(best, func(s source) bool { return s.variant == variant }); len(best) == 0 {
			return source{}, f.explainNoVariant(variant)
		}
	}
	least := slices.MinFunc(best, func(a, b source) int { return a.rank(variant) - b.rank(variant) }).rank(variant)
	best = only(best, func(s source) bool { return s.rank(variant) == least })
	if slices.ContainsFunc(best, func(s source) bool { return s.stem != best[0].stem }) {
		return source{}, f.explainSeveral(best)
	}
	if plain := only(best, func(s source) bool { return s.variant == "" }); len(plain) > 0 {
		best = plain
	}
	if variants := variantsOf(best); len(variants) > 1 {
		return source{}, fmt.Errorf("the folder has several variants (%s); %s", listMany(variants), askForVariant)
	}
	if best[0].role == shardRole && len(best) > 1 {
		return source{}, f.explainSeveral(best)
	}
	return best[0], nil
}

// rank says how surely a source is its folder's model; the least wins.
func (s source) rank(variant string) int {
	wanted := s.variant == variant
	switch {
	case wanted && s.isIndex() && s.stem == transformersStem:
		return 0
	case wanted && s.isIndex() && s.stem != adapterStem:
		return 1
	case wanted && s.role == wholeRole && s.stem == transformersStem:
		return 2
	case s.stem == transformersStem || s.stem == diffusersStem:
		return 3
	case s.isIndex():
		return 4
	}
	return 5
}

func only(sources []source, keep func(source) bool) []source {
	return slices.DeleteFunc(slices.Clone(sources), func(s source) bool { return !keep(s) })
}

func variantsOf(sources []source) (variants []string) {
	for _, s := range sources {
		if s.variant != "" {
			variants = append(variants, s.variant)
		}
	}
	slices.Sort(variants)
	return slices.Compact(variants)
}

func (f *folder) explainEmpty() error {
	const none = "the folder has no .safetensors file"
	// Three levels reach the parts of a pipeline from the top of its cache: snapshots/REVISION/unet.
	ours, others := f.below(3)
	switch {
	case len(ours) > 0:
		text := fmt.Sprintf("%s, but has models in folders below (%s); give the path of one", none, listMany(ours))
		if others = slices.Concat(f.others, others); len(others) > 0 {
			text += fmt.Sprintf(". The rest is in other formats (%s)", listMany(others))
		}
		return errors.New(text)
	case len(f.others) > 0:
		return fmt.Errorf("%s, only other formats (%s); %s", none, listSome(f.others), convert)
	case len(others) > 0:
		return fmt.Errorf("%s, and its folders (%s) have only other formats; convert them to safetensors", none, listMany(others))
	}
	return errors.New(none)
}

func (f *folder) explainNoVariant(variant string) error {
	has := "its files have none in their names, so ask for none"
	if variants := variantsOf(f.sources); len(variants) > 0 {
		has = "it has " + listMany(variants)
	}
	return notExistError(fmt.Sprintf("the folder has no variant %s; %s%s", quote(variant), has, f.mentionBelow()))
}

func (f *folder) explainSeveral(equals []source) error {
	var names []string
	for _, s := range equals {
		names = append(names, s.name)
	}
	what, fix := "files (%s) and no index", "give the path of one"
	switch {
	case equals[len(equals)-1].isIndex():
		what = "indexes (%s)"
	case equals[len(equals)-1].role == shardRole:
		// The path of a shard would load only that shard.
		what, fix = "models (%s), not all with an index", "move the files of one to a folder of their own"
	case equals[0].isIndex():
		what = "models (%s)"
	}
	return fmt.Errorf("the folder has several "+what+"; %s%s", listMany(names), fix, f.mentionBelow())
}

func (f *folder) mentionBelow() string {
	if ours, _ := f.below(1); len(ours) > 0 {
		return fmt.Sprintf(". There are also models in folders below (%s)", listMany(ours))
	}
	return ""
}
