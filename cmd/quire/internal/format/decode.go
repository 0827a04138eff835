package format

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
)

// tryLines ends the errors that suggest the input is the user's own JSON.
const tryLines = "; to send each line as it is, use --format lines"

// parseJSON reads what AppendJSON writes. It walks the object itself, since
// json.Unmarshal would overlook repeated and miscased fields, and replace what
// is not Unicode.
func parseJSON(line []byte) (client.Message, error) {
	if !utf8.Valid(line) {
		return client.Message{}, errors.New("not UTF-8, as JSON must be; put other bytes in value_base64, or use --format lines")
	}
	var (
		m client.Message
		p pair
		d = decoder{json.NewDecoder(bytes.NewReader(line))}
	)
	err := d.object(func(name string) (err error) {
		switch name {
		case "topic", "partition", "offset", "append_time":
			_, err = d.raw()
		case "timestamp":
			m.Timestamp, err = d.time()
		case "headers":
			m.Headers, err = d.headers()
		default:
			err = p.field(d, name)
		}
		return err
	})
	if err != nil {
		return client.Message{}, fmt.Errorf("%w%s", err, tryLines)
	}
	if _, err := d.Token(); !errors.Is(err, io.EOF) {
		return client.Message{}, errors.New("more follows the JSON object" + tryLines)
	}
	if !p.hasValue {
		return client.Message{}, errors.New(`no "value" field` + tryLines)
	}
	m.Key, m.Value = p.key, p.value
	return m, nil
}

// A pair is the key and value of a message or a header.
type pair struct {
	key, value []byte
	hasValue   bool
}

func (p *pair) field(d decoder, name string) (err error) {
	switch name {
	case "key", "key_base64":
		p.key, err = d.bytes(name)
	case "value", "value_base64":
		p.value, err = d.bytes(name)
		p.hasValue = true
	default:
		err = fmt.Errorf("unknown field %.60q", name)
	}
	return err
}

type decoder struct{ *json.Decoder }

// object calls field to read the value of each name.
func (d decoder) object(field func(name string) error) error {
	if token, _ := d.Token(); token != json.Delim('{') {
		return errors.New("not a JSON object")
	}
	var seen []string
	for d.More() {
		token, err := d.Token()
		if err != nil {
			return malformed(err)
		}
		name, _ := token.(string)
		plain := strings.TrimSuffix(name, "_base64")
		if slices.Contains(seen, plain) {
			return fmt.Errorf("field %q is given twice", plain)
		}
		if err := field(name); err != nil {
			return err
		}
		seen = append(seen, plain)
	}
	return d.end()
}

// end reads the bracket that closes an object or a list.
func (d decoder) end() error {
	if _, err := d.Token(); err != nil {
		return malformed(err)
	}
	return nil
}

func (d decoder) raw() (raw json.RawMessage, err error) {
	if err := d.Decode(&raw); err != nil {
		return nil, malformed(err)
	}
	return raw, nil
}

func malformed(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("the JSON object does not end on this line")
	}
	return fmt.Errorf("not valid JSON: %w", err)
}

// bytes reads a string or null. Only null gives nil.
func (d decoder) bytes(name string) ([]byte, error) {
	raw, err := d.raw()
	if err != nil || string(raw) == "null" {
		return nil, err
	}
	if raw[0] != '"' {
		return nil, fmt.Errorf("%q must be a string or null", name)
	}
	text := []byte(raw[1 : len(raw)-1])
	if bytes.IndexByte(text, '\\') >= 0 {
		var unescaped string
		if hasLoneSurrogate(text) || json.Unmarshal(raw, &unescaped) != nil {
			return nil, fmt.Errorf("%q holds half of a UTF-16 surrogate pair", name)
		}
		text = []byte(unescaped)
	}
	if !strings.HasSuffix(name, "_base64") {
		return text, nil
	}
	data, err := base64.StdEncoding.AppendDecode([]byte{}, text)
	if err != nil {
		return nil, fmt.Errorf("%q is not standard, padded base64", name)
	}
	return data, nil
}

// hasLoneSurrogate searches the inside of a well-formed JSON string.
func hasLoneSurrogate(text []byte) bool {
	const size = len(`\ud83d`)
	escape := func(at int) rune {
		if !bytes.HasPrefix(text[at:], []byte(`\u`)) {
			return 0
		}
		unit, _ := strconv.ParseUint(string(text[at+2:at+size]), 16, 16)
		return rune(unit)
	}
	for i := 0; i < len(text); i++ {
		if text[i] != '\\' {
			continue
		}
		if first := escape(i); utf16.IsSurrogate(first) {
			if i += size; utf16.DecodeRune(first, escape(i)) == utf8.RuneError {
				return true
			}
		}
		i++ // What is escaped may be a backslash.
	}
	return false
}

func (d decoder) time() (time.Time, error) {
	raw, err := d.raw()
	if err != nil || string(raw) == "null" {
		return time.Time{}, err
	}
	// A number is taken only where appendTime writes one. Any other is as likely
	// to count seconds as milliseconds.
	if millis, err := strconv.ParseInt(string(raw), 10, 64); err == nil {
		if t := time.UnixMilli(millis); !fitsRFC3339(t) {
			return t, nil
		}
	}
	// Databases write a space for the T, and strftime no colon in the zone.
	text := strings.Replace(strings.ToUpper(string(raw)), " ", "T", 1)
	for _, layout := range []string{`"2006-01-02T15:04:05Z07:00"`, `"2006-01-02T15:04:05Z0700"`} {
		if t, err := time.Parse(layout, text); err == nil {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf(`timestamp %.60s is not RFC 3339, as "2026-03-01T09:00:00Z" is`, raw)
}

func (d decoder) headers() ([]client.Header, error) {
	token, err := d.Token()
	switch {
	case err != nil:
		return nil, malformed(err)
	case token == nil:
		return nil, nil
	case token != json.Delim('['):
		return nil, errors.New(`"headers" must be a list of objects, each with a key and a value`)
	}
	var headers []client.Header
	for d.More() {
		if len(headers) == limits.Headers {
			return nil, fmt.Errorf("more headers than the limit of %d", limits.Headers)
		}
		var p pair
		err := d.object(func(name string) error { return p.field(d, name) })
		if err == nil && (p.key == nil || !p.hasValue) {
			err = errors.New("needs a key and a value")
		}
		if err != nil {
			return nil, fmt.Errorf("header %d: %w", len(headers)+1, err)
		}
		headers = append(headers, client.Header{Key: string(p.key), Value: p.value})
	}
	return headers, d.end()
}
