package main

import (
	"fmt"
	"math/big"
	"regexp"
	"strings"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// sizeFlag is a flag that takes a byte count with an optional unit.
type sizeFlag int

func (s *sizeFlag) UnmarshalText(text []byte) error {
	size, err := parseSize(string(text))
	*s = sizeFlag(size)
	return err
}

var sizePattern = regexp.MustCompile(`^(\d{1,30}(?:\.\d{1,30})?|\.\d{1,30})[\s\p{Zs}]*(?:([kmgtpe])(ib?|b)?|b|bytes?)?$`)

// parseSize reads a byte count such as "4096", "8GiB" or "1.5 GB", in any case. KiB, Ki and K are powers of 1024 and
// KB is a power of 1000, as in GNU tools. A fraction of a unit is rounded up to a whole byte.
func parseSize(text string) (int, error) {
	match := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil {
		if strings.HasPrefix(text, "-") {
			return 0, fmt.Errorf("size %.64q is negative", text)
		}
		return 0, fmt.Errorf("%.64q is not a size; write bytes, as in 1048576, or add a unit, as in 512MiB or 1.5GiB", text)
	}
	number, prefix, suffix := match[1], match[2], match[3]
	if prefix == "" && strings.Contains(number, ".") {
		return 0, fmt.Errorf("size %.64q is not a whole number of bytes; drop the point or add a unit, as in 1.5GiB", text)
	}
	value, _ := new(big.Rat).SetString(number) // the pattern admits only decimals
	step := big.NewRat(bytesize.KiB, 1)
	if suffix == "b" {
		step = big.NewRat(1000, 1)
	}
	if prefix != "" {
		for range strings.Index("kmgtpe", prefix) + 1 {
			value.Mul(value, step)
		}
	}
	size := new(big.Int).Quo(value.Num(), value.Denom())
	if !value.IsInt() {
		size.Add(size, big.NewInt(1))
	}
	if !size.IsInt64() {
		return 0, fmt.Errorf("size %.64q is too large; it must be under 8 EiB", text)
	}
	return int(size.Int64()), nil
}
