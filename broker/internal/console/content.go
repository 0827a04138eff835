package console

import (
	"encoding/hex"
	"unicode/utf8"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// How much of a message is shown.
const (
	valueBytes   = 4096
	labelBytes   = 256
	shownHeaders = 16
)

type messageRow struct {
	Offset      int64       `json:"offset,string"`
	AppendTime  int64       `json:"append_time"`
	Timestamp   int64       `json:"timestamp,string"`
	Bytes       int         `json:"bytes"`
	Key         *content    `json:"key"`
	Value       *content    `json:"value"`
	Headers     []headerRow `json:"headers,omitempty"`
	MoreHeaders int         `json:"more_headers,omitempty"`
}

type headerRow struct {
	Key   *content `json:"key"`
	Value *content `json:"value"`
}

// A content is the first Shown of some Bytes: as they are if they are UTF-8, and
// else in hexadecimal. It is nil for null.
type content struct {
	Text   string `json:"text"`
	Binary bool   `json:"binary,omitempty"`
	Shown  int    `json:"shown"`
	Bytes  int    `json:"bytes"`
}

func newMessageRow(stored *brokerapi.StoredMessage) *messageRow {
	m := stored.Message
	row := &messageRow{
		Offset: stored.Offset, AppendTime: stored.AppendTime, Timestamp: m.GetTimestamp(), Bytes: len(m.Key) + len(m.Value),
		Key: contentOf(m.Key, labelBytes), Value: contentOf(m.Value, valueBytes),
	}
	for _, h := range m.Headers {
		if row.Bytes += len(h.Key) + len(h.Value); len(row.Headers) == shownHeaders {
			row.MoreHeaders++
		} else {
			row.Headers = append(row.Headers, headerRow{contentOf([]byte(h.Key), labelBytes), contentOf(h.Value, labelBytes)})
		}
	}
	return row
}

func contentOf(data []byte, limit int) *content {
	if data == nil {
		return nil
	}
	// A cut through a character would make text look like binary.
	cut := min(len(data), limit)
	for cut < len(data) && cut > limit-utf8.UTFMax && !utf8.RuneStart(data[cut]) {
		cut--
	}
	if utf8.Valid(data[:cut]) {
		return &content{Text: string(data[:cut]), Shown: cut, Bytes: len(data)}
	}
	cut = min(len(data), limit/4)
	return &content{Text: hex.EncodeToString(data[:cut]), Binary: true, Shown: cut, Bytes: len(data)}
}
