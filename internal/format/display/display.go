// Package display formats things for people: names of values, counts, and text from files and other programs.
package display

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
)

// Printable spells out, as Go escapes, the characters that a terminal would act on or that would hide or reorder others.
func Printable(text string) string { return Short(text, math.MaxInt) }

// Short is Printable, cut with an ellipsis after the character that brings it to mostBytes.
func Short(text string, mostBytes int) string {
	var out strings.Builder
	for _, r := range text {
		switch {
		case out.Len() >= mostBytes:
			return out.String() + "…"
		case unicode.IsGraphic(r):
			out.WriteRune(r)
		default:
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

// Enum picks value's name from those of the values from 0 up. A value past the last reads as a conversion: "Kind(9)".
func Enum[E ~uint8](typeName string, value E, names ...string) string {
	if int(value) >= len(names) {
		return fmt.Sprintf("%s(%d)", typeName, uint8(value))
	}
	return names[value]
}

// Count is "1 buffer" or "2 buffers", for a noun whose plural adds an s.
func Count[N ~int | ~int64](count N, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", count, noun)
}

// WithReason is "text (reason)", or text alone if there is no reason.
func WithReason(text, reason string) string {
	if reason == "" {
		return text
	}
	return text + " (" + reason + ")"
}
