// Package testnorm makes inputs of the fused norm whose results are exact, so that every device must give the same bytes.
package testnorm

import (
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// Epsilon is too small to change a result.
const Epsilon = 1e-6

// Case is what all the ranks agree on. Every value is a whole number that bfloat16 holds, for up to 8 ranks.
type Case struct {
	Elem                        dtype.Type
	Ranks, Tokens, Hidden, Seed int
}

// X is one rank's term.
func (c Case) X(rank int) []byte {
	return c.encode(c.Tokens, func(token, i int) int { return c.term(rank, token, i) })
}

// Residual makes the terms add up to Total.
func (c Case) Residual() []byte {
	return c.encode(c.Tokens, func(token, i int) int {
		rest := c.total(token, i)
		for rank := range c.Ranks {
			rest -= c.term(rank, token, i)
		}
		return rest
	})
}

// Weight has the elements of one token.
func (c Case) Weight() []byte { return c.encode(1, func(_, i int) int { return 5 * c.gain(i) }) }

// Total is the residual after the norm.
func (c Case) Total() []byte { return c.encode(c.Tokens, c.total) }

// Out is the norm's result.
func (c Case) Out() []byte {
	return c.encode(c.Tokens, func(token, i int) int { return c.unit(token, i) * c.gain(i) })
}

func (c Case) term(rank, token, i int) int { return (7*i + 5*token + 3*rank + c.Seed) % 23 }

func (c Case) gain(i int) int { return 1 + (i+c.Seed)%13 }

func (c Case) total(token, i int) int { return c.unit(token, i) << (token % 3) }

// unit is ±1 and ±7 in turn, whose root mean square is 5.
func (c Case) unit(token, i int) int {
	return []int{1, 7, -1, 7, 1, -7}[(i+token+c.Seed)%6]
}

func (c Case) encode(tokens int, value func(token, i int) int) []byte {
	values := make([]float32, tokens*c.Hidden)
	for at := range values {
		values[at] = float32(value(at/c.Hidden, at%c.Hidden))
	}
	data := make([]byte, 2*len(values))
	must.Do(dtype.Encode(data, c.Elem, values))
	return data
}
