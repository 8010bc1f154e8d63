// Package invariants turns on the checks that the allocator's structures make of themselves. Build with the tag
// gpumem_invariants to have them, and package lockrank's too.
package invariants

// Must panics if a check has found a fault.
func Must(fault error) {
	if fault != nil {
		panic("broken invariant: " + fault.Error())
	}
}

// Pacer spaces out checks whose cost grows with a structure, so that they add a constant to each operation.
type Pacer struct{ operations int }

// Due counts an operation on a structure of size parts. A small one is checked every time.
func (p *Pacer) Due(size int) bool {
	const partsPerOperation = 64
	if p.operations++; p.operations*partsPerOperation < size {
		return false
	}
	p.operations = 0
	return true
}
