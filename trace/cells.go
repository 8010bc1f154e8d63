package trace

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// The errors in this file complete a sentence that starts with a cell's column and text.

// clean strips the spaces around a cell, a stray byte-order mark, and the Ctrl-Z that ends a file joined by Windows.
func clean(cell string) string {
	return strings.TrimFunc(cell, func(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == '\x1a' })
}

func parseAction(text string) (Action, error) {
	for action := Allocate; action <= AllocateFailure; action++ {
		if strings.EqualFold(text, action.String()) {
			return action, nil
		}
	}
	return 0, fmt.Errorf("is not %q, %q or %q", Allocate, Free, AllocateFailure)
}

// parseAddress reads a pointer as C and C++ libraries print it: 0x7f00, 00007F00, 0 or (nil).
func parseAddress(text string) (uint64, error) {
	text = strings.ToLower(text)
	if text == "(nil)" || text == "nullptr" {
		return 0, nil
	}
	address, err := strconv.ParseUint(strings.TrimPrefix(text, "0x"), 16, 64)
	if err != nil {
		return 0, errors.New("is not a 64-bit hexadecimal address, such as 0x7f00a000")
	}
	return address, nil
}

// parseClock reads H:MM:SS with any fraction, and gives 0 for anything else.
func parseClock(text string) time.Duration {
	clock, err := time.Parse(time.TimeOnly, text)
	if err != nil {
		return 0
	}
	return clock.Sub(time.Date(0, time.January, 1, 0, 0, 0, 0, time.UTC))
}

var (
	scientific   = regexp.MustCompile(`^(\d+)(?:[.,](\d*))?[eE]\+?(\d{1,3})$`)
	zeroFraction = regexp.MustCompile(`^(.*\d)([.,])0+$`)
	grouped      = regexp.MustCompile(`^[1-9]\d{0,2}(?:[.,'’\p{Zs}]\d{2,3})*([.,'’\p{Zs}])\d{3}$`)
	markThenZero = regexp.MustCompile(`^[1-9]\d{0,2}([.,])000$`)

	errNotCount = errors.New("is not a whole number")
)

// A countParser reads one column of whole numbers as spreadsheets spell them: 1024, 1024.0, 1,024, 1 024, 1.024E+03.
// It learns what the marks mean from the numbers that leave no doubt.
type countParser struct {
	thousands, decimal string
}

func newCountParser(separator rune) countParser {
	if separator == ',' { // locales with a decimal comma use another separator
		return countParser{thousands: ","}
	}
	return countParser{}
}

func (p *countParser) parse(text string) (int, error) {
	if n, err := strconv.Atoi(text); err == nil && n >= 0 {
		return n, nil
	}
	digits, err := p.plainDigits(text)
	if err != nil {
		return 0, err
	}
	n, err := strconv.Atoi(digits)
	switch {
	case strings.HasPrefix(text, "-") && len(text) > 1:
		return 0, errors.New("is negative")
	case errors.Is(err, strconv.ErrRange):
		return 0, errors.New("is too large; it must be under 2^63")
	case err != nil:
		return 0, errNotCount
	}
	return n, nil
}

func (p *countParser) plainDigits(text string) (string, error) {
	if match := scientific.FindStringSubmatch(text); match != nil {
		return expand(match[1], match[2], match[3])
	}
	if match := markThenZero.FindStringSubmatch(text); match != nil {
		return p.resolve(text, match[1])
	}
	if match := zeroFraction.FindStringSubmatch(text); match != nil && !strings.Contains(match[1], match[2]) {
		text, p.decimal = match[1], match[2]
	}
	if match := grouped.FindStringSubmatch(text); match != nil {
		p.thousands = match[1]
		return strings.ReplaceAll(text, p.thousands, ""), nil
	}
	return text, nil
}

// resolve decides whether text, which is like "64.000", means 64 or 64000.
func (p *countParser) resolve(text, mark string) (string, error) {
	whole, _, _ := strings.Cut(text, mark)
	switch {
	case mark == p.thousands && mark != p.decimal:
		return whole + "000", nil
	case mark == p.decimal && mark != p.thousands:
		return whole, nil
	}
	return "", fmt.Errorf("could mean %s or %[1]s000; save the column as plain digits", whole)
}

// expand accepts scientific notation only if it gives every digit down to the units.
func expand(whole, fraction, exponent string) (string, error) {
	shift, _ := strconv.Atoi(exponent) // at most three digits
	if shift > len(fraction) {
		return "", errors.New("has lost its last digits to scientific notation; use the original log, or save the column as plain digits")
	}
	if strings.Trim(fraction[shift:], "0") != "" {
		return "", errNotCount
	}
	return whole + fraction[:shift], nil
}
