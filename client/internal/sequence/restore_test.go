package sequence

import (
	"errors"
	"testing"

	"github.com/quire-mq/quire/internal/record"
)

// An owner from before a restore refuses a layout that the restore has brought back, and the next owner takes it.
func TestARefusalForGoodSaysNothingOfALaterAttempt(t *testing.T) {
	for name, refusalComesLate := range map[string]bool{"refused, then sent again": false, "sent again, then refused": true} {
		t.Run(name, func(t *testing.T) {
			var outcomes []Outcome
			w := NewWindow(1, func(_ int, r Result) { outcomes = append(outcomes, r.Outcome) })
			var builder record.Builder
			builder.Add(record.Record{})
			w.Add(builder.Build(record.Uncompressed), 0)
			refusal := Failure{Err: errors.New("wrong layout"), NeverStored: true}

			first, _ := w.Next()
			if refusalComesLate {
				w.NewRound()
			} else {
				w.Fail(first, refusal)
			}
			if _, sent := w.Next(); !sent {
				t.Fatal("the batch was not sent again")
			}
			if refusalComesLate {
				w.Fail(first, refusal)
			}
			w.FailAll(refusal.Err)
			if len(outcomes) != 1 || outcomes[0] != Unknown {
				t.Errorf("the outcomes are %v, though an attempt is still in flight", outcomes)
			}
		})
	}
}
