package models

import (
	"fmt"
	"math"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// This file has the models' part in a budget that they share with other processes.

const memberName = "models"

// describeBudget takes the most that the models may hold.
func (c *Catalog) describeBudget(most int) string {
	if most == c.cfg.SharedBudget {
		return "the budget is " + bytesize.Format(most)
	}
	return fmt.Sprintf("the members' guarantees leave %s of the budget of %s", bytesize.Format(most), bytesize.Format(c.cfg.SharedBudget))
}

// leaveBudget returns once the keeper can no longer have a model unloaded. It gives back what it can while the keeper is there to hear.
func (c *Catalog) leaveBudget() error {
	if c.member == nil {
		return nil
	}
	c.unload(math.MaxInt, "unloading")
	return c.member.Close()
}
