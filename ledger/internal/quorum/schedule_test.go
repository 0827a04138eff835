package quorum

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

var schedules = flag.Int("schedules", 20_000, "how many seeded schedules to run")

// A sim is one ledger's life: a writer, bookies and rival recoverers, whose
// messages arrive late, out of order or never. The tally and the verdicts are
// the real ones. The bookies do only what bookie.thrift promises.
type sim struct {
	*rand.Rand
	quorum int
	// bookies holds the write set, and then a spare.
	bookies []*simBookie
	members int
	tally   *Tally
	sent    int64
	// inFlight holds what happens when each message arrives.
	inFlight []func()

	// recovering means that the writer's epoch has passed.
	recovering bool
	closed     *Verdict
	// damaged counts the disks that have lost anything but by a tombstone.
	damaged int
	fault   error
}

type simBookie struct {
	length int64
	// fenced stands for a fence, a later run and the floor alike.
	fenced, unsure, forgotten bool
	// crashed says that it has stopped uncleanly, and older that it lost entries then without knowing.
	crashed, older bool
}

func newSim(seed uint64) *sim {
	s := &sim{Rand: rand.New(rand.NewPCG(seed, 0))}
	// Write sets smaller than usual, down to the quorum, are among these.
	s.members = 1 + s.IntN(5)
	s.quorum = 1 + s.IntN(s.members)
	s.tally = NewTally(s.members, s.quorum)
	for range s.members + 1 {
		s.bookies = append(s.bookies, new(simBookie))
	}
	return s
}

func (s *sim) send(arrive func()) { s.inFlight = append(s.inFlight, arrive) }

// deliver favours the oldest message, so that appends are often in order.
func (s *sim) deliver(lose bool) {
	if len(s.inFlight) == 0 {
		return
	}
	i := s.IntN(2) * s.IntN(len(s.inFlight))
	arrive := s.inFlight[i]
	s.inFlight = slices.Delete(s.inFlight, i, i+1)
	if !lose {
		arrive()
	}
}

func (s *sim) write() {
	entry := s.sent
	s.sent++
	for i, b := range s.bookies[:s.members] {
		s.send(func() {
			if b.fenced || b.length != entry {
				s.send(func() { s.tally.Drop(i) })
				return
			}
			b.length++
			s.send(func() { s.tally.Confirm(i, entry+1) })
		})
	}
}

func (s *sim) closeByWriter() {
	s.tally.Stop()
	length := s.tally.Acked()
	s.send(func() {
		if !s.recovering {
			s.close(Verdict{Length: length})
		}
	})
}

// recover makes one attempt, which goes on as far as its messages get through.
func (s *sim) recover() {
	s.recovering = true
	answers := make([]Answer, s.members)
	for i, b := range s.bookies[:s.members] {
		s.send(func() {
			answer := Answer{Kind: Forgotten}
			if !b.forgotten {
				b.fenced, answer = true, Answer{Sure, b.length}
			}
			if b.crashed && !b.forgotten {
				answer.Kind = Crashed
			}
			if b.unsure && !b.forgotten {
				answer.Kind = Unsure
			}
			s.send(func() {
				answers[i] = answer
				if verdict, ok := Decide(answers, s.quorum); ok {
					s.replicate(verdict)
				}
			})
		})
	}
}

func (s *sim) replicate(verdict Verdict) {
	holders := 0
	for _, b := range s.bookies {
		s.send(func() {
			if b.forgotten || s.holders(verdict.Length) == 0 {
				return
			}
			b.fenced, b.length = true, max(b.length, verdict.Length)
			s.send(func() {
				if holders++; holders == s.quorum {
					s.close(verdict)
				}
			})
		})
	}
}

func (s *sim) holders(length int64) (n int) {
	for _, b := range s.bookies {
		if !b.forgotten && b.length >= length {
			n++
		}
	}
	return n
}

func (s *sim) close(verdict Verdict) {
	if s.closed != nil {
		return
	}
	s.closed = &verdict
	if held := s.holders(verdict.Length); held < s.quorum-s.damaged {
		s.fault = fmt.Errorf("closed at %d with %d holders", verdict.Length, held)
	}
	// A member that was never heard cannot confirm the word of one that has crashed.
	unheard := slices.ContainsFunc(s.bookies, func(b *simBookie) bool { return b.forgotten }) &&
		slices.ContainsFunc(s.bookies, func(b *simBookie) bool { return b.crashed })
	if verdict.Doubtful && s.damaged < s.quorum && !unheard {
		s.fault = fmt.Errorf("closed in doubt after the loss of only %d disks", s.damaged)
	}
}

func (s *sim) damage(b *simBookie) {
	if !b.unsure && !b.older {
		s.damaged++
	}
	b.fenced, b.unsure, b.forgotten = true, true, b.forgotten || s.IntN(3) == 0
	b.length = s.Int64N(b.length + 1)
}

// crash restarts a bookie, perhaps on an older disk.
func (s *sim) crash(b *simBookie) {
	b.fenced, b.crashed = true, true
	if b.unsure || b.older || s.damaged+1 >= s.quorum || s.IntN(2) == 0 {
		return
	}
	s.damaged++
	b.older, b.length = true, s.Int64N(b.length+1)
}

func (s *sim) step() {
	switch b, roll := s.bookies[s.IntN(s.members)], s.IntN(200); {
	case roll < 20:
		s.write()
	case roll < 23:
		s.recover()
	case roll < 24:
		s.closeByWriter()
	case roll < 25:
		b.fenced = true // It restarts.
	case roll < 27:
		s.damage(b)
	case roll < 29:
		s.crash(b)
	default:
		s.deliver(roll < 33)
	}
	// A loss that nobody knows of is outvoted only while fewer than a quorum of disks are bad.
	outvoted := s.damaged < s.quorum || !slices.ContainsFunc(s.bookies, func(b *simBookie) bool { return b.older })
	if s.closed != nil && !s.closed.Doubtful && outvoted && s.tally.Acked() > s.closed.Length {
		s.fault = fmt.Errorf("closed at %d, and %d entries are acknowledged", s.closed.Length, s.tally.Acked())
	}
}

func TestNoScheduleLosesAnAcknowledgedEntryWithoutSayingSo(t *testing.T) {
	var acked, doubtful int
	for seed := range uint64(*schedules) {
		s := newSim(seed)
		for i := 0; i < 200 && s.fault == nil; i++ {
			s.step()
		}
		// Once faults end, one more attempt closes it, if a quorum of disks is left.
		for s.recover(); len(s.inFlight) > 0; {
			s.deliver(false)
		}
		s.step()
		if s.closed == nil && s.holders(0) >= s.quorum {
			s.fault = errors.New("it was never closed")
		}
		if s.fault != nil {
			t.Fatalf("seed %d, with a quorum of %d in %d: %v", seed, s.quorum, s.members, s.fault)
		}
		if s.tally.Acked() > 0 {
			acked++
		}
		if s.closed != nil && s.closed.Doubtful {
			doubtful++
		}
	}
	if acked < *schedules/4 || doubtful < *schedules/50 {
		t.Fatalf("of %d schedules, only %d acknowledged anything and %d ended in doubt", *schedules, acked, doubtful)
	}
}
