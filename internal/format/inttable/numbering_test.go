package inttable

import (
	"math/rand/v2"
	"testing"
)

func TestNumberingAgreesWithAMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var got Numbering
	want := map[uint64]int{}
	for range 50_000 {
		key := random.Uint64N(20_000) << 49
		number, known := want[key]
		if found, ok := got.Find(key); ok != known || ok && found != number {
			t.Fatalf("Find(%#x) is %d, %t; want %d, %t", key, found, ok, number, known)
		}
		if !known {
			number = len(want)
			want[key] = number
		}
		if added, isNew := got.Add(key); added != number || isNew == known || got.Key(number) != key || got.Len() != len(want) {
			t.Fatalf("Add(%#x) is %d, %t; want %d, %t", key, added, isNew, number, !known)
		}
	}
}

func TestEqualHashesAreToldApart(t *testing.T) {
	var n Numbering
	var kept []rune
	for _, letter := range "abacbc" {
		number, isNew := n.AddHashed(7, func(number int) bool { return kept[number] == letter })
		if isNew {
			kept = append(kept, letter)
		}
		if number != int(letter-'a') {
			t.Errorf("%c has number %d", letter, number)
		}
	}
}
