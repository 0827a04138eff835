package format

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
)

// A jsonMessage is a line as AppendJSON writes it.
type jsonMessage struct {
	jsonPair
	Timestamp jsonField `json:"timestamp"`
	Headers   jsonField `json:"headers"`
	// Where the message came from is ignored.
	Topic      jsonField `json:"topic"`
	Partition  jsonField `json:"partition"`
	Offset     jsonField `json:"offset"`
	AppendTime jsonField `json:"append_time"`
}

// A jsonPair is the key and value of a message or a header.
type jsonPair struct {
	Key         jsonField `json:"key"`
	KeyBase64   jsonField `json:"key_base64"`
	Value       jsonField `json:"value"`
	ValueBase64 jsonField `json:"value_base64"`
}

// A jsonField counts how often it is given, since encoding/json would silently keep only the last.
type jsonField struct {
	count int
	// raw is nil if the field is absent or null.
	raw []byte
}

func (f *jsonField) UnmarshalJSON(raw []byte) error {
	f.count++
	if string(raw) != "null" {
		f.raw = bytes.Clone(raw)
	}
	return nil
}

// parseJSON reads what AppendJSON writes.
func parseJSON(line []byte) (client.Message, error) {
	if !utf8.Valid(line) {
		return client.Message{}, errors.New(
			"not UTF-8, as JSON must be; put other bytes in value_base64, or use --format lines")
	}
	m, err := decodeMessage(line)
	if err != nil {
		// The input may be the user's own JSON, which is meant to be the value.
		return client.Message{}, fmt.Errorf("%w; to send each line as it is, use --format lines", err)
	}
	return m, nil
}

var errNotObject = errors.New("not a JSON object")

func decodeMessage(line []byte) (m client.Message, err error) {
	if !bytes.HasPrefix(bytes.TrimSpace(line), []byte("{")) {
		return m, errNotObject
	}
	var object jsonMessage
	decoder := newDecoder(line)
	if err := decoder.Decode(&object); err != nil {
		return m, rephrase(err)
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return m, errors.New("more follows the JSON object")
	}
	if !object.hasValue() {
		return m, errors.New(`no "value" field`)
	}
	if m.Key, m.Value, err = object.decode(); err != nil {
		return m, err
	}
	if err := cmp.Or(once("timestamp", object.Timestamp.count), once("headers", object.Headers.count)); err != nil {
		return m, err
	}
	if m.Timestamp, err = decodeTime(object.Timestamp.raw); err != nil {
		return m, err
	}
	m.Headers, err = decodeHeaders(object.Headers.raw)
	return m, err
}

func newDecoder(data []byte) *json.Decoder {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	return decoder
}

// rephrase puts an error of encoding/json in the user's terms.
func rephrase(err error) error {
	if _, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("not valid JSON: %w", err)
	}
	if _, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return errNotObject
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("the JSON object does not end on this line")
	}
	// What is left is an unknown field, whose name may be of any length.
	return fmt.Errorf("%.80s", strings.TrimPrefix(err.Error(), "json: "))
}

func once(name string, count int) error {
	if count > 1 {
		return fmt.Errorf("field %q is given twice", name)
	}
	return nil
}

func (p *jsonPair) hasValue() bool { return p.Value.count+p.ValueBase64.count > 0 }

func (p *jsonPair) decode() (key, value []byte, err error) {
	key, keyErr := decodeBytes("key", p.Key, p.KeyBase64)
	value, valueErr := decodeBytes("value", p.Value, p.ValueBase64)
	return key, value, cmp.Or(keyErr, valueErr)
}

// decodeBytes reads a field that is given either as text or as base64. It returns nil only for null or an absent field.
func decodeBytes(name string, plain, encoded jsonField) ([]byte, error) {
	if err := once(name, plain.count+encoded.count); err != nil {
		return nil, err
	}
	if encoded.raw == nil {
		return decodeString(name, plain.raw)
	}
	name += "_base64"
	text, err := decodeString(name, encoded.raw)
	if err != nil {
		return nil, err
	}
	data, err := base64.StdEncoding.AppendDecode([]byte{}, text)
	if err != nil {
		return nil, fmt.Errorf("%q is not standard, padded base64", name)
	}
	return data, nil
}

// pairedSurrogates matches a JSON string unless it escapes half of a surrogate pair, which encoding/json would silently
// turn into U+FFFD.
var pairedSurrogates = regexp.MustCompile(`(?i)^(?:[^\\]|\\[^u]|\\u(?:[^d]|d[0-7]|d[89ab]..\\ud[c-f]))*$`)

func decodeString(name string, raw []byte) ([]byte, error) {
	if raw == nil {
		return nil, nil
	}
	var text string
	if json.Unmarshal(raw, &text) != nil {
		return nil, fmt.Errorf("%q must be a string or null", name)
	}
	if strings.Contains(text, "\ufffd") && !pairedSurrogates.Match(raw) {
		return nil, fmt.Errorf("%q holds half of a UTF-16 surrogate pair", name)
	}
	return []byte(text), nil
}

func decodeTime(raw []byte) (time.Time, error) {
	if raw == nil {
		return time.Time{}, nil
	}
	// A number is taken only where appendTime writes one. Any other is as likely to count seconds as milliseconds.
	if millis, err := strconv.ParseInt(string(raw), 10, 64); err == nil && !fitsRFC3339(time.UnixMilli(millis)) {
		return time.UnixMilli(millis), nil
	}
	// Databases write a space for the T, and strftime writes no colon in the zone.
	text := strings.Replace(strings.ToUpper(string(raw)), " ", "T", 1)
	for _, layout := range []string{`"2006-01-02T15:04:05Z07:00"`, `"2006-01-02T15:04:05Z0700"`} {
		if t, err := time.Parse(layout, text); err == nil {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf(`timestamp %.60s is not RFC 3339, as "2026-03-01T09:00:00Z" is`, raw)
}

// decodeHeaders reads one header at a time, so that a list far over the limit takes no memory.
func decodeHeaders(raw []byte) (headers []client.Header, _ error) {
	if raw == nil {
		return nil, nil
	}
	decoder := newDecoder(raw)
	if token, _ := decoder.Token(); token != json.Delim('[') {
		return nil, errors.New(`"headers" must be a list of objects, each with a key and a value`)
	}
	for decoder.More() {
		if len(headers) == limits.Headers {
			return nil, fmt.Errorf("more headers than the limit of %d", limits.Headers)
		}
		header, err := decodeHeader(decoder)
		if err != nil {
			return nil, fmt.Errorf("header %d: %w", len(headers)+1, err)
		}
		headers = append(headers, header)
	}
	return headers, nil
}

func decodeHeader(decoder *json.Decoder) (client.Header, error) {
	var object jsonPair
	if err := decoder.Decode(&object); err != nil {
		return client.Header{}, rephrase(err)
	}
	key, value, err := object.decode()
	if err == nil && (key == nil || !object.hasValue()) {
		err = errors.New("needs a key and a value")
	}
	return client.Header{Key: string(key), Value: value}, err
}

// AppendJSON appends a message as one JSON object, with no newline. It does not use encoding/json, whose reflection
// would set the pace of a fast consumer.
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

// appendString quotes text that is valid UTF-8. It escapes DEL and the C1 controls too, which JSON allows and a
// terminal may obey.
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
		out = append(out, text[plain:start]...)
		plain = i + 1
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

// appendTime falls back to milliseconds since 1970 for the years that RFC 3339 cannot write, which a producer that sent
// nanoseconds by mistake will reach.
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
