package cli

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/units"
)

// The words for no limit.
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
	define(positive{sizeLimit{(*units.Size)(&s.RetentionBytes)}},
		"retention-size", "how much of each partition's newest data to keep, or "+unlimited, unlimited)
	define(durability{&s.Durability},
		"durability", "confirm a message once it is synced, or once it is buffered by the operating system", string(client.DurabilitySynced))
	define(countLimit{&s.SyncCount},
		"sync-count", "sync a buffered partition after so many messages, or "+unlimited, unlimited)
	define(positive{sizeLimit{(*units.Size)(&s.SyncBytes)}},
		"sync-size", "sync a buffered partition after so much data, or "+unlimited, unlimited)
	define(positive{(*units.Duration)(&s.SyncInterval)},
		"sync-interval", "sync a buffered message within this time, at most 1h", "1s")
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

type sizeLimit struct{ *units.Size }

func (r sizeLimit) Set(text string) error {
	if strings.EqualFold(text, unlimited) {
		*r.Size = units.Size(client.Unlimited)
	} else if err := r.Size.Set(text); err != nil {
		return fmt.Errorf("%w, or %s", err, unlimited)
	}
	return nil
}

type countLimit struct{ value *int64 }

func (c countLimit) Set(text string) error {
	count, err := strconv.ParseInt(text, 10, 64)
	if strings.EqualFold(text, unlimited) {
		count = client.Unlimited
	} else if err != nil || count < 1 {
		return fmt.Errorf("want a whole number, at least 1, or %s", unlimited)
	}
	*c.value = count
	return nil
}

func (c countLimit) String() string { return strconv.FormatInt(*c.value, 10) }
func (countLimit) Type() string     { return "N" }

type durability struct{ value *client.Durability }

func (d durability) Set(text string) error {
	chosen := client.Durability(strings.ToLower(text))
	if chosen != client.DurabilitySynced && chosen != client.DurabilityBuffered {
		return fmt.Errorf("want %s or %s", client.DurabilitySynced, client.DurabilityBuffered)
	}
	*d.value = chosen
	return nil
}

func (d durability) String() string { return string(*d.value) }
func (durability) Type() string     { return "synced|buffered" }
