package main

import (
	"fmt"
	"regexp"
	"strings"
)

// header holds the typedefs of the preprocessed headers.
type header struct {
	types      map[string]declaration
	prototypes map[string]string // parameter lists, by the name of the PFN_ typedef
}

// declaration is a typedef, a member or a parameter.
type declaration struct {
	name     string // empty for an anonymous union
	base     string // a type's name, or "struct", "union" or "enum" with a body
	body     string
	pointers int
	length   string // of an array
}

var (
	prototype  = regexp.MustCompile(`^CUresult ?\( ?\* ?(PFN_\w+) ?\) ?\((.*)\)$`)
	compound   = regexp.MustCompile(`^(struct|union|enum)[\w ]*\{(.*)\} ?(\w*)$`)
	simple     = regexp.MustCompile(`^([\w ]*\w)([ *]+)(\w+)(?:\[(\w+)\])?$`)
	qualifiers = regexp.MustCompile(`\bconst\b`)
)

func readHeader(include string) (*header, error) {
	text, err := compile(include, includes, "-E", "-P")
	if err != nil {
		return nil, err
	}
	h := &header{types: map[string]declaration{}, prototypes: map[string]string{}}
	for _, statement := range statements(qualifiers.ReplaceAllString(text, "")) {
		rest, ok := strings.CutPrefix(statement, "typedef ")
		if !ok {
			continue
		}
		if m := prototype.FindStringSubmatch(rest); m != nil {
			h.prototypes[m[1]] = m[2]
		} else if d, err := parseDeclaration(rest); err == nil { // The rest matters only if a listed name needs it.
			h.types[d.name] = d
		}
	}
	return h, nil
}

// statements splits at the semicolons outside braces, and reduces all spacing to single spaces.
func statements(text string) []string {
	var all []string
	depth, start := 0, 0
	for i, c := range text {
		switch {
		case c == '{':
			depth++
		case c == '}':
			depth--
		case c == ';' && depth == 0:
			all = append(all, strings.Join(strings.Fields(text[start:i]), " "))
			start = i + 1
		}
	}
	return all
}

func parseDeclaration(text string) (declaration, error) {
	text = strings.TrimSpace(text)
	if m := compound.FindStringSubmatch(text); m != nil {
		return declaration{base: m[1], body: m[2], name: m[3]}, nil
	}
	if m := simple.FindStringSubmatch(text); m != nil {
		return declaration{base: m[1], pointers: strings.Count(m[2], "*"), name: m[3], length: m[4]}, nil
	}
	return declaration{}, fmt.Errorf("cannot parse the declaration %q", text)
}

func parseDeclarations(texts []string) ([]declaration, error) {
	all := make([]declaration, len(texts))
	for i, text := range texts {
		var err error
		if all[i], err = parseDeclaration(text); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// definition follows a chain of typedefs to the one with a body.
func (h *header) definition(name string) (declaration, error) {
	for d, ok := h.types[name]; ok && d.pointers == 0; d, ok = h.types[d.base] {
		if d.body != "" {
			return d, nil
		}
	}
	return declaration{}, fmt.Errorf("the headers define no struct, union or enum %s", name)
}

var enumerator = regexp.MustCompile(`(?:^|,) ?(\w+)`)

func (h *header) enumerators(name string) ([]string, error) {
	d, err := h.definition(name)
	var names []string
	for _, m := range enumerator.FindAllStringSubmatch(d.body, -1) {
		names = append(names, m[1])
	}
	return names, err
}
