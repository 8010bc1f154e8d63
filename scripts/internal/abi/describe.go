package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

var (
	comment    = regexp.MustCompile(`(?s)/\*.*?\*/|//[^\n]*`)
	forCPP     = regexp.MustCompile(`#ifdef __cplusplus\s+(extern "C" \{|\})\s+#endif`)
	directive  = regexp.MustCompile(`(?m)^[ \t]*#.*`)
	frame      = regexp.MustCompile(`^#(ifndef GPUMEM_H|define GPUMEM_H|endif|include <std\w+\.h>)$`)
	statement  = regexp.MustCompile(`[^;{]*(\{[^}]*\}[^;]*)?;`)
	structType = regexp.MustCompile(`^typedef struct (\w+) \{(.*)\} (\w+);$`)
	fields     = regexp.MustCompile(`^((?:\w+ )+)([^(]+)$`)
	spacing    = strings.NewReplacer("( ", "(", " )", ")", " ,", ",", " ;", ";", "* ", "*")
)

// describe leaves out comments and layout. It keeps parameters' names, which alone show that two of a type have changed
// places. It refuses C that it does not understand, rather than leave that unguarded.
func describe(header string) (lines []string, err error) {
	header = forCPP.ReplaceAllString(comment.ReplaceAllString(header, " "), "")
	for _, line := range directive.FindAllString(header, -1) {
		switch line = tidy(line); {
		case frame.MatchString(line):
		case strings.HasPrefix(line, "#define ") && !strings.HasSuffix(line, `\`):
			lines = append(lines, line)
		default:
			return nil, fmt.Errorf("cannot record %q, which may change the meaning of what follows", line)
		}
	}
	header = directive.ReplaceAllString(header, "")
	if rest := tidy(statement.ReplaceAllString(header, "")); rest != "" {
		return nil, fmt.Errorf("cannot record %q, which is not a whole declaration", rest)
	}
	for _, text := range statement.FindAllString(header, -1) {
		described, err := describeStatement(tidy(text))
		if err != nil {
			return nil, err
		}
		lines = append(lines, described...)
	}
	return lines, nil
}

func tidy(text string) string {
	return spacing.Replace(strings.Join(strings.Fields(strings.NewReplacer("*", " *", ",", ", ").Replace(text)), " "))
}

func describeStatement(text string) (lines []string, err error) {
	if !strings.Contains(text, "{") {
		return []string{text}, nil
	}
	parts := structType.FindStringSubmatch(text)
	if parts == nil || parts[1] != parts[3] {
		return nil, fmt.Errorf("cannot record %q; write typedef struct NAME { ... } NAME", text)
	}
	var members []string
	for group := range strings.SplitSeq(strings.TrimSuffix(tidy(parts[2]), ";"), ";") {
		split := fields.FindStringSubmatch(strings.TrimSpace(group))
		if split == nil {
			return nil, fmt.Errorf("cannot record the field %q of %s", group, parts[1])
		}
		for name := range strings.SplitSeq(split[2], ", ") {
			members = append(members, split[1]+name)
		}
	}
	for i, member := range members {
		lines = append(lines, fmt.Sprintf("%s, field %d: %s", parts[1], i+1, member))
	}
	if members[0] != "size_t struct_size" { // Nothing would tell the library that a caller's is shorter.
		lines = slices.Insert(lines, 0, fmt.Sprintf("%s has exactly %d fields", parts[1], len(members)))
	}
	return lines, nil
}
