package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const minorLine = "#define GPUMEM_ABI_MINOR "

func compare(before, after []string) error {
	oldMinor, oldErr := minorOf(before)
	newMinor, newErr := minorOf(after)
	if err := errors.Join(oldErr, newErr); err != nil {
		return err
	}
	switch gone, added := onlyIn(before, after), onlyIn(after, before); {
	case gone != "":
		return fmt.Errorf("programs that use the C library depend on these, which have changed or gone:%s", gone)
	case newMinor < oldMinor:
		return fmt.Errorf("GPUMEM_ABI_MINOR has fallen from %d to %d", oldMinor, newMinor)
	case added != "" && newMinor == oldMinor:
		return fmt.Errorf("raise GPUMEM_ABI_MINOR above %d, so that programs can tell that the C library has these:%s", oldMinor, added)
	}
	return nil
}

func minorOf(record []string) (int, error) {
	for _, line := range record {
		if number, ok := strings.CutPrefix(line, minorLine); ok {
			return strconv.Atoi(number)
		}
	}
	return 0, errors.New("a record lacks GPUMEM_ABI_MINOR")
}

// onlyIn lists the lines of a that b lacks, apart from the minor version.
func onlyIn(a, b []string) string {
	var list strings.Builder
	for _, line := range a {
		if !slices.Contains(b, line) && !strings.HasPrefix(line, minorLine) {
			list.WriteString("\n  " + line)
		}
	}
	return list.String()
}
