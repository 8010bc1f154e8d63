//go:build !gpumem_invariants

package invariants

// Enabled says whether the checks run.
const Enabled = false
