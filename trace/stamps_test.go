package trace

import "testing"

func TestStampsReachEveryPage(t *testing.T) {
	const mostPerRun = 3
	for _, address := range []int{stampPage, stampPage + 256, 2*stampPage - 256, 2*stampPage - 8, 2*stampPage - 3} {
		for _, pages := range []int{0, 1, 2, 3, 8} {
			for extra := 1; extra <= 300; extra++ {
				size := pages*stampPage + extra
				end, touched := 0, map[int]bool{}
				runs := appendRuns(nil, uintptr(address), size, mostPerRun)
				for _, r := range runs {
					if r.offset < end || r.width < 1 || r.count > mostPerRun || r.count > 1 && r.offset+r.count*stampPage > size {
						t.Fatalf("%d bytes at %#x: bad run %+v in %+v", size, address, r, runs)
					}
					for i := range r.count {
						end = r.offset + i*stampPage + r.width
						touched[(address+end-r.width)/stampPage] = true
						touched[(address+end-1)/stampPage] = true
					}
				}
				if want := (address+size-1)/stampPage - address/stampPage + 1; runs[0].offset != 0 || end != size || len(touched) != want {
					t.Fatalf("%d bytes at %#x: %+v reaches %d of %d pages and ends at %d", size, address, runs, len(touched), want, end)
				}
			}
		}
	}
}

func TestALargeBlockTakesFourCopies(t *testing.T) {
	if runs := appendRuns(nil, stampPage+256, 20<<30, ringStamps); len(runs) != 4 {
		t.Errorf("got %+v", runs)
	}
}
