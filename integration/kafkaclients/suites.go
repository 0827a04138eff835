//go:build suites

package kafkaclients

// These imports keep the suites in go.mod. Nothing is built with this file's tag.
import (
	_ "github.com/IBM/sarama"
	_ "github.com/Shopify/toxiproxy/v2/cmd/server"
	_ "github.com/segmentio/kafka-go"
	_ "github.com/twmb/franz-go/pkg/kgo"
)
