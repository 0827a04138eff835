package format

import (
	"encoding/base64"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/quire-mq/quire/client"
)

// AppendJSON appends a message as one JSON object, with no newline. It does not
// use encoding/json, whose reflection would set the pace of a fast consumer.
func AppendJSON(out []byte, m *client.Message) []byte {
	out = appendString(append(out, `{"topic":`...), []byte(m.Topic))
	out = strconv.AppendInt(append(out, `,"partition":`...), int64(m.Partition), 10)
	out = strconv.AppendInt(append(out, `,"offset":`...), m.Offset, 10)
	out = appendTime(append(out, `,"timestamp":`...), m.Timestamp)
	out = appendTime(append(out, `,"append_time":`...), m.AppendTime)
	out = appendPair(append(out, ','), m.Key, m.Value)
	out = append(out, `,"headers":[`...)
	for i, h := range m.Headers {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(appendPair(append(out, '{'), []byte(h.Key), h.Value), '}')
	}
	return append(out, "]}"...)
}

func appendPair(out, key, value []byte) []byte {
	return appendField(append(appendField(out, "key", key), ','), "value", value)
}

func appendField(out []byte, name string, data []byte) []byte {
	out = append(append(out, '"'), name...)
	switch {
	case data == nil:
		return append(out, `":null`...)
	case utf8.Valid(data):
		return appendString(append(out, `":`...), data)
	default:
		return append(base64.StdEncoding.AppendEncode(append(out, `_base64":"`...), data), '"')
	}
}

// appendString quotes text that is valid UTF-8. It escapes DEL and the C1 controls
// too, which JSON allows and a terminal may obey.
func appendString(out, text []byte) []byte {
	const hex = "0123456789abcdef"
	out = append(out, '"')
	plain := 0
	for i, c := range text {
		start := i
		switch {
		case c > 0x7f && c < 0xa0 && text[i-1] == 0xc2:
			start-- // A C1 control is 0xc2 and then its own number.
		case c >= ' ' && c != '"' && c != '\\' && c != 0x7f:
			continue
		}
		out, plain = append(out, text[plain:start]...), i+1
		switch c {
		case '"', '\\':
			out = append(out, '\\', c)
		case '\n':
			out = append(out, `\n`...)
		case '\r':
			out = append(out, `\r`...)
		case '\t':
			out = append(out, `\t`...)
		default:
			out = append(out, '\\', 'u', '0', '0', hex[c>>4], hex[c&0xf])
		}
	}
	return append(append(out, text[plain:]...), '"')
}

// appendTime falls back to milliseconds since 1970 for the years that RFC 3339
// cannot write, which a producer that sent nanoseconds by mistake will reach.
func appendTime(out []byte, t time.Time) []byte {
	if !fitsRFC3339(t) {
		return strconv.AppendInt(out, t.UnixMilli(), 10)
	}
	return append(t.UTC().AppendFormat(append(out, '"'), "2006-01-02T15:04:05.000Z07:00"), '"')
}

func fitsRFC3339(t time.Time) bool {
	year := t.UTC().Year()
	return 0 <= year && year <= 9999
}
