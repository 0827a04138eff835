package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/units"
	"github.com/quire-mq/quire/internal/limits"
)

// The words for no retention limit.
const (
	forever   = "forever"
	unlimited = "unlimited"
)

// topicFlags defines the settings that a topic is created with and can later
// change. One that is not given stays zero, and so is left to the cluster.
func topicFlags(flags *pflag.FlagSet, s *client.TopicSettings, creating bool) {
	define := func(value pflag.Value, name, usage, byDefault string) {
		if creating {
			usage += " (default " + byDefault + ")"
		}
		flags.Var(value, name, usage)
	}
	define(number{&s.Replicas, 1, limits.Replicas},
		"replicas", "how many bookies store each message", "3; 1 on an all-in-one server")
	define(quorum{number{&s.Quorum, 1, limits.Replicas}},
		"quorum", "how many must have a message before it is acknowledged", "majority")
	define(messageSize{&s.MaxMessageBytes},
		"max-message-size", "the limit on a message's key, value and headers together", "8MiB")
	define(positive{retention{(*units.Duration)(&s.Retention)}},
		"retention", "how long to keep a message, or "+forever, "7d")
	define(positive{retentionSize{(*units.Size)(&s.RetentionBytes)}},
		"retention-size", "how much of each partition's newest data to keep, or "+unlimited, unlimited)
}

// A quorum is a number, or the word for its default.
type quorum struct{ number }

func (q quorum) Set(text string) error {
	if strings.EqualFold(text, "majority") {
		*q.value = 0
		return nil
	}
	return q.number.Set(text)
}

type messageSize struct{ value *int }

func (m messageSize) Set(text string) error {
	var size units.Size
	if err := size.Set(text); err != nil {
		return err
	}
	if size < 1 || size > limits.MessageBytes {
		return fmt.Errorf("want from 1 byte to the limit of %s", units.Size(limits.MessageBytes))
	}
	*m.value = int(size)
	return nil
}

func (m messageSize) String() string { return units.Size(*m.value).String() }
func (messageSize) Type() string     { return "SIZE" }

type retention struct{ *units.Duration }

func (r retention) Set(text string) error {
	if strings.EqualFold(text, forever) {
		*r.Duration = units.Duration(client.Forever)
	} else if err := r.Duration.Set(text); err != nil {
		return fmt.Errorf("%w, or %s", err, forever)
	}
	return nil
}

type retentionSize struct{ *units.Size }

func (r retentionSize) Set(text string) error {
	if strings.EqualFold(text, unlimited) {
		*r.Size = units.Size(client.Unlimited)
	} else if err := r.Size.Set(text); err != nil {
		return fmt.Errorf("%w, or %s", err, unlimited)
	}
	return nil
}
