package ranks

import "context"

// A socket shows that a rank of this node has died, but not that it has been stopped or frozen. So ranks in different
// processes also send each other heartbeats over their links.

// sendBeats runs until the job ends. Each link has its own, so that a full socket delays no other.
func (j *job) sendBeats(l *link) {
	j.everyInterval(func() { _ = l.send(j.running, frame{kind: frameBeat}) }) // The peer notices what does not arrive.
}

// watchLinks fails the job when a peer's heartbeats stop.
func (j *job) watchLinks() {
	silences := make([]silence, len(j.links))
	j.everyInterval(func() {
		for rank, l := range j.links {
			switch {
			case l == nil || l.hasEnded():
			case l.heard.Swap(false):
				silences[rank] = newSilence()
			case !silences[rank].checked.IsZero(): // A peer that never sent one is of a release that does not.
				j.extendSilence(rank, &silences[rank])
			}
		}
	})
}

// startLinkBeats sends the first heartbeats before it returns, so that a rank which has joined is being watched.
func (j *job) startLinkBeats(ctx context.Context) {
	started := false
	for rank, l := range j.links {
		if l != nil && j.members[rank].Process != thisProcess {
			_ = l.send(ctx, frame{kind: frameBeat}) // The barrier that follows reports what went wrong.
			j.workers.Go(func() { j.sendBeats(l) })
			started = true
		}
	}
	if started {
		j.workers.Go(j.watchLinks)
	}
}
