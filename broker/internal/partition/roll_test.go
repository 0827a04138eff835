package partition

import (
	"math"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestALedgerRollsAtAnEighthOfTheRetentionOrAtTheConfiguredAge(t *testing.T) {
	const week, never = 7 * 24 * time.Hour, time.Duration(math.MaxInt64)
	for _, c := range []struct{ configured, retention, want time.Duration }{
		{0, week, 21 * time.Hour},
		{0, 0, never},
		{0, time.Second, time.Second},
		{time.Hour, week, time.Hour},
		{time.Hour, 0, time.Hour},
		{time.Hour, 8 * time.Minute, time.Minute},
	} {
		broker := &shared{Config: &Config{LedgerAge: c.configured}}
		if got := broker.ledgerAge(&metaapi.Topic{RetentionMs: c.retention.Milliseconds()}); got != c.want {
			t.Errorf("with the age %v and the retention %v, got %v, want %v", c.configured, c.retention, got, c.want)
		}
	}
}
