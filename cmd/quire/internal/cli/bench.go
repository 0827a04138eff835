package cli

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/cmd/quire/internal/bench"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/units"
)

func newBench() *cobra.Command {
	cfg := bench.Config{Duration: 10 * time.Second}
	size := units.Size(1 << 10)
	cmd := command("bench TOPIC", "Measure a topic: write random bytes, read them back and fail on any loss")
	flags := cmd.Flags()
	flags.Var(&size, "size", "the size of each message")
	flags.Var((*units.Duration)(&cfg.Duration), "duration", "how long to write for")
	flags.Var(number{&cfg.Rate, 1, math.MaxInt}, "rate", "messages a second (default: as many as possible)")
	flags.Var(number{&cfg.InFlight, 1, math.MaxInt}, "in-flight",
		"the most unacknowledged messages (default: enough to saturate)")
	yes := flags.BoolP("yes", "y", false, "write even to a topic that holds other messages")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if size < bench.MinSize || size > limits.MessageBytes {
			return usagef("--size must be from %d bytes to the limit of %s",
				bench.MinSize, units.Size(limits.MessageBytes))
		}
		if cfg.Duration == 0 {
			return usagef("--duration must be more than 0")
		}
		cfg.Topic, cfg.Size = args[0], int(size)
		if !*yes {
			if others, err := bench.HoldsOthers(ctx, c.Client, cfg.Topic); err != nil {
				return c.suggestTopic(ctx, err, cfg.Topic)
			} else if others {
				return fmt.Errorf("topic %q holds messages that bench did not write; "+
					"add --yes to put random bytes after them", cfg.Topic)
			}
		}
		r, err := bench.Run(ctx, c.Client, cfg)
		if err != nil {
			return c.suggestTopic(ctx, err, cfg.Topic)
		}
		return show(benchReport{
			Messages: r.Messages, Size: size,
			ProducePerSecond: perSecond(r.Messages, r.Producing), ConsumePerSecond: perSecond(r.Messages, r.Consuming),
			AckP50: milliseconds(r.AckP50), AckP99: milliseconds(r.AckP99),
		})
	})
	return cmd
}

func perSecond(n int64, d time.Duration) float64 { return math.Round(10*float64(n)/d.Seconds()) / 10 }

func milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

type benchReport struct {
	Messages         int64      `json:"messages"`
	Size             units.Size `json:"size"`
	ProducePerSecond float64    `json:"produce_per_second"`
	ConsumePerSecond float64    `json:"consume_per_second"`
	AckP50           float64    `json:"ack_p50_ms"`
	AckP99           float64    `json:"ack_p99_ms"`
}

func (f benchReport) text(p *page) {
	rate := func(n float64) string { return fmt.Sprintf("%.0f messages/s, %.1f MB/s", n, n*float64(f.Size)/1e6) }
	p.row("messages", fmt.Sprintf("%d of %d bytes, all read back once and intact", f.Messages, f.Size))
	p.row("produce", rate(f.ProducePerSecond))
	p.row("consume", rate(f.ConsumePerSecond))
	p.row("ack latency", fmt.Sprintf("p50 %.2f ms, p99 %.2f ms", f.AckP50, f.AckP99))
}
