package main

import (
	"errors"
	"fmt"
	"go/token"
	"slices"
	"strings"
)

// errByValue marks a function that gets a symbol but no method: each processor passes its arguments in its own way.
var errByValue = errors.New("a struct or a float is passed by value")

// generator collects the parts of the output.
type generator struct {
	*header
	structNames map[string]string // Go names, by the name of the defining typedef

	constants, results, resultNames strings.Builder
	structs, layouts                strings.Builder
	ids, symbols, methods           strings.Builder
}

func (g *generator) files() map[string]string {
	return map[string]string{
		"constants_gen.go": fmt.Sprintf("const (\n%s)\n\nconst (\n%s)\n\nvar resultNames = map[Result]string{\n%s}\n",
			&g.constants, &g.results, &g.resultNames),
		"structs_gen.go": fmt.Sprintf("import (\n\"structs\"\n\"unsafe\"\n)\n\n%s"+
			"// These compile only while each size and offset is the C compiler's.\nvar (\n%s)\n", &g.structs, &g.layouts),
		"functions_gen.go": fmt.Sprintf("import \"github.com/gpumem/gpumem/internal/sys/ffi\"\n\n"+
			"const (\n_ Func = iota\n%sfuncCount\n)\n\nvar symbols = [funcCount]symbol{\n%s}\n\n%s", &g.ids, &g.symbols, &g.methods),
	}
}

// goName drops CUDA's prefix and exports the rest.
func goName(name string) string {
	for _, prefix := range []string{"CUDA_", "CU_", "CU", "cu"} {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			return exported(rest)
		}
	}
	return exported(name)
}

func exported(name string) string { return strings.ToUpper(name[:1]) + name[1:] }

func (g *generator) addConstant(name string) {
	fmt.Fprintf(&g.constants, "%s = %s\n", goName(name), cValue("%s", name))
}

func (g *generator) addEnum(name string) error {
	names, err := g.enumerators(name)
	for _, name := range names {
		g.addConstant(name)
	}
	return err
}

func (g *generator) addResults() error {
	names, err := g.enumerators("CUresult")
	for _, name := range names {
		fmt.Fprintf(&g.results, "%s Result = %s\n", goName(name), cValue("%s", name))
		fmt.Fprintf(&g.resultNames, "%s: %q,\n", goName(name), name)
	}
	return err
}

// scalars maps C types on 64-bit Linux. Addresses that are not the Go heap's are integers.
var scalars = map[string]string{
	"char": "byte", "unsigned char": "uint8", "unsigned short": "uint16", "int": "int32", "unsigned int": "uint32",
	"unsigned long long": "uint64", "cuuint32_t": "uint32", "cuuint64_t": "uint64", "size_t": "int",
	"float": "float32", "enum": "int32", "CUdeviceptr_v2": "uintptr",
}

func (g *generator) goType(d declaration) (string, error) {
	prefix := strings.Repeat("*", d.pointers)
	if d.length != "" {
		prefix = "[" + d.length + "]" + prefix
	}
	if d.pointers > 0 && (d.base == "void" || strings.HasPrefix(d.base, "struct ")) {
		return strings.TrimSuffix(prefix, "*") + "uintptr", nil
	}
	for _, known := range []map[string]string{scalars, g.structNames} {
		if name, ok := known[d.base]; ok {
			return prefix + name, nil
		}
	}
	target, ok := g.types[d.base]
	if !ok {
		return "", fmt.Errorf("%s has no Go type; list it as a struct first", d.name)
	}
	name, err := g.goType(target)
	return prefix + name, err
}

func (g *generator) addStruct(name, member string) error {
	d, err := g.definition(name)
	if err != nil {
		return err
	}
	body, err := g.structType(d, member, place{cType: name, goValue: goName(name) + "{}"})
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	g.structNames[d.name] = goName(name)
	fmt.Fprintf(&g.structs, "// %s is %s.\ntype %[1]s %[3]s\n\n", goName(name), name, body)
	g.assert("unsafe.Sizeof("+goName(name)+"{})", cValue("sizeof(%s)", name))
	return nil
}

func (g *generator) assert(goValue, want string) {
	fmt.Fprintf(&g.layouts, "_ [%s]byte = [%s]byte{}\n", want, goValue)
}

// place names a struct, or one nested in it, in both languages.
type place struct {
	cType, goValue string
}

func (p place) cMember(name string) string { return fmt.Sprintf("((%s *)0)->%s", p.cType, name) }

func (g *generator) structType(d declaration, member string, at place) (string, error) {
	fields, err := parseDeclarations(statements(d.body))
	if err != nil {
		return "", err
	}
	padding := ""
	if d.base == "union" {
		fields = slices.DeleteFunc(fields, func(f declaration) bool { return f.name != member })
		if len(fields) == 0 {
			return "", fmt.Errorf("the union has no member %q", member)
		}
		padding = "_ [" + cValue("sizeof(%s) - sizeof(%s)", at.cType, at.cMember(member)) + "]byte\n"
	}
	lines := []string{"struct {", "_ structs.HostLayout"}
	for _, field := range fields {
		line, err := g.field(field, at)
		if err != nil {
			return "", err
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, "\n") + "\n" + padding + "}", nil
}

func (g *generator) field(d declaration, in place) (string, error) {
	if d.name == "" {
		// An anonymous union ends with its widest member, which on little-endian machines also sets the others.
		members, err := parseDeclarations(statements(d.body))
		if err != nil {
			return "", err
		}
		d = members[len(members)-1]
	}
	goValue := in.goValue + "." + exported(d.name)
	g.assert("unsafe.Offsetof("+goValue+")", cValue("offsetof(%s, %s)", in.cType, d.name))
	if d.body != "" {
		body, err := g.structType(d, "", place{cType: "__typeof__(" + in.cMember(d.name) + ")", goValue: goValue})
		return exported(d.name) + " " + body, err
	}
	name, err := g.goType(d)
	return exported(d.name) + " " + name, err
}

func (g *generator) addFunction(name, version string, optional bool) error {
	typedef := "PFN_" + name + "_v" + version
	list, ok := g.prototypes[typedef]
	if !ok {
		return fmt.Errorf("cudaTypedefs.h has no %s", typedef)
	}
	id := "Fn" + goName(name)
	fmt.Fprintln(&g.ids, id)
	fmt.Fprintf(&g.symbols, "%s: {%q, %s, %t},\n", id, name, version, optional)
	params, args, err := g.parameters(list)
	if errors.Is(err, errByValue) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("%s: %w", typedef, err)
	}
	fmt.Fprintf(&g.methods, "// %s calls %s.\nfunc (c Caller) %[1]s(%[3]s) Status {\nreturn c.call(%s, %s)\n}\n\n",
		goName(name), typedef, strings.Join(params, ", "), id, strings.Join(args, ", "))
	return nil
}

func (g *generator) parameters(list string) (params, args []string, err error) {
	if list == "void" {
		return nil, nil, nil
	}
	declarations, err := parseDeclarations(strings.Split(list, ","))
	if err != nil {
		return nil, nil, err
	}
	for _, d := range declarations {
		typ, err := g.goType(d)
		if err != nil {
			return nil, nil, err
		}
		name := strings.ToLower(d.name[:1]) + d.name[1:]
		if token.IsKeyword(name) || name == "c" {
			name += "_"
		}
		params = append(params, name+" "+typ)
		switch {
		case typ[0] == '*':
			args = append(args, "ffi.Addr(c.Frame, "+name+")")
		case strings.Contains(typ, "int") && !token.IsExported(typ), typ == "byte":
			args = append(args, "uintptr("+name+")")
		default:
			return nil, nil, errByValue
		}
	}
	return params, args, nil
}
