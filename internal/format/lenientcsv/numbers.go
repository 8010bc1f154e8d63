package lenientcsv

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// The errors in this file complete a sentence that starts with a cell's column and text.

var (
	scientific   = regexp.MustCompile(`^(\d+)(?:[.,](\d*))?[eE]\+?(\d{1,3})$`)
	zeroFraction = regexp.MustCompile(`^(.*\d)([.,])0+$`)
	grouped      = regexp.MustCompile(`^[1-9]\d{0,2}(?:[.,'’\p{Zs}]\d{2,3})*([.,'’\p{Zs}])\d{3}$`)
	markThenZero = regexp.MustCompile(`^[1-9]\d{0,2}([.,])000$`)

	errNotInt = errors.New("is not a whole number")
)

// An intParser reads one column of whole numbers as spreadsheets spell them: 1024, 1024.0, 1,024, 1 024, 1.024E+03.
// It learns the thousands and decimal separators from the numbers that are unambiguous.
type intParser struct {
	thousands, decimal string
}

func newIntParser(separator rune) intParser {
	if separator == ',' { // locales with a decimal comma use another separator
		return intParser{thousands: ","}
	}
	return intParser{}
}

func (p *intParser) parse(text string) (int, error) {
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
		return 0, errNotInt
	}
	return n, nil
}

func (p *intParser) plainDigits(text string) (string, error) {
	if match := scientific.FindStringSubmatch(text); match != nil {
		return expandScientific(match[1], match[2], match[3])
	}
	if match := markThenZero.FindStringSubmatch(text); match != nil {
		return p.disambiguate(text, match[1])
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

// disambiguate decides whether text, which is like "64.000", means 64 or 64000.
func (p *intParser) disambiguate(text, mark string) (string, error) {
	whole, _, _ := strings.Cut(text, mark)
	switch {
	case mark == p.thousands && mark != p.decimal:
		return whole + "000", nil
	case mark == p.decimal && mark != p.thousands:
		return whole, nil
	}
	return "", fmt.Errorf("could mean %s or %[1]s000; save the column as plain digits", whole)
}

// expandScientific accepts scientific notation only if it gives every digit down to the units.
func expandScientific(whole, fraction, exponent string) (string, error) {
	shift, _ := strconv.Atoi(exponent) // at most three digits
	if shift > len(fraction) {
		return "", errors.New("has lost its last digits to scientific notation; use the original log, or save the column as plain digits")
	}
	if strings.Trim(fraction[shift:], "0") != "" {
		return "", errNotInt
	}
	return whole + fraction[:shift], nil
}
