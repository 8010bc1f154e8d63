package timeline

import "testing"

func TestEndedEngineStreamsAreForgotten(t *testing.T) {
	withBench(t, func(b *bench) {
		lasting := NewEngine(b.events, b.stream)
		for range 3 * maxUnended {
			brief := NewEngine(b.events, b.stream)
			lasting.Link(brief)
			b.ok(brief.Seal())
			b.events.Settle()
		}
		lasting.Link(NewEngine(b.events, b.stream))
		if streams, links := len(b.events.engines.streams), len(lasting.engine.links); streams != 2 || links != 1 {
			t.Errorf("%d streams and %d links are left", streams, links)
		}
	})
}
