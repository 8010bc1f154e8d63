package main

import "testing"

func TestMain(m *testing.M) {
	beSecondRank()
	beTwin()
	beJobProcess()
	beVictim()
	m.Run()
}
