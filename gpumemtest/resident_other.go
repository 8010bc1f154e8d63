//go:build !linux

package gpumemtest

// forEachResident visits nothing, since only Linux is asked which pages take up memory.
func forEachResident(uintptr, int, func(addr uintptr, size int)) {}
