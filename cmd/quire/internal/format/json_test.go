package format

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
)

func TestJSONHasTheDocumentedFields(t *testing.T) {
	m := client.Message{
		Topic: "t", Partition: 1, Offset: 2,
		Timestamp:  time.UnixMilli(1500).In(time.FixedZone("", 3600)),
		AppendTime: time.UnixMilli(2000),
		Value:      []byte("\"é\"\n\x01<\x7f\u009b©€"),
		Headers:    []client.Header{{Key: "", Value: []byte{}}, {Key: "n"}, {Key: "\xff", Value: []byte{0xfe}}},
	}
	want := `{"topic":"t","partition":1,"offset":2,"timestamp":"1970-01-01T00:00:01.500Z","append_time":"1970-01-01T00:00:02.000Z",` +
		`"key":null,"value":"\"é\"\n\u0001<\u007f\u009b©€",` +
		`"headers":[{"key":"","value":""},{"key":"n","value":null},{"key_base64":"/w==","value_base64":"/g=="}]}`
	if got := string(AppendJSON(nil, &m)); got != want {
		t.Fatalf("got  %s\nwant %s", got, want)
	}
}

func TestJSONReadsAsOtherToolsWriteIt(t *testing.T) {
	input := "\ufeff" + ` { "value" : "\u00e9\ud83d\ude00\/\\ud800", "headers": null, "timestamp": null }` + "\r\n \r\n" +
		`{"value_base64":"","key_base64":null,"topic":{"any":["thing"]}}` + "\n" + `{"Value":"\uFFFD\uD83D\uDE00\ud7ff"}`
	got, _, err := readAll(strings.NewReader(input), Options{JSON: true, MaxMessage: 100})
	if want := values(`é😀/\ud800`, "", "\ufffd😀\ud7ff"); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("got %v, %v", got, err)
	}
}

func TestTimestampsReadInTheirCommonSpellings(t *testing.T) {
	for _, text := range []string{"1970-01-01T00:00:01.5Z", "1970-01-01 00:00:01.500z", "1970-01-01T01:00:01.5+0100"} {
		if m, err := parseJSON([]byte(`{"value":null,"timestamp":"` + text + `"}`)); err != nil || m.Timestamp.UnixMilli() != 1500 {
			t.Errorf("%s: got %v, %v", text, m.Timestamp, err)
		}
	}
}

func TestJSONThatIsNotAMessageIsRefused(t *testing.T) {
	for line, want := range map[string]string{
		`plain`:                     "not a JSON object",
		`[{"value":"v"}]`:           "not a JSON object",
		`{`:                         "does not end",
		`{"value":"v"`:              "does not end",
		`{"value":"v",}`:            "not valid JSON",
		`{"value":"v"]`:             "not valid JSON",
		`{"value":"v"}{}`:           "more follows",
		`{"key":"k"}`:               `no "value" field`,
		`{"value":"v","user":1}`:    `unknown field "user"`,
		`{"value":"v","value":"w"}`: `"value" is given twice`,
		`{"value":"v","Value":"w"}`: `"value" is given twice`,
		`{"value":"v","headers":[],"headers":[]}`: `"headers" is given twice`,
		`{"value":"v","headers":[1]}`:             "header 1: not a JSON object",
		`{"value":"v","headers":[{"k":"a"}]}`:     `header 1: unknown field "k"`,
		`{"value":"\ufffd\uD83D\u0041"}`:          "surrogate",
		`{"value":"\ud83d\ude00\ude00"}`:          "surrogate",
		`{"value":"v","value_base64":"dg=="}`:     `"value" is given twice`,
		`{"value":{"a":1}}`:                       `"value" must be a string or null`,
		`{"value_base64":"*"}`:                    "base64",
		`{"value":"\ud800"}`:                      "surrogate",
		`{"value":"\udc00\ud800"}`:                "surrogate",
		"{\"value\":\"caf\xe9\"}":                 "not UTF-8",
		`{"value":"v","timestamp":"yesterday"}`:   "not RFC 3339",
		`{"value":"v","timestamp":1772355600}`:    "not RFC 3339",
		`{"value":"v","headers":{"a":"b"}}`:       "must be a list",
		`{"value":"v","headers":[{"key":"a"}]}`:   "header 1: needs a key and a value",
		`{"value":"v","headers":[` + strings.Repeat(`{"key":"","value":""},`, limits.Headers) + `{}]}`: "limit of 1024",
	} {
		got, at, err := readAll(strings.NewReader("{\"value\":\"v\"}\n\n"+line), Options{JSON: true, MaxMessage: 100})
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "--format lines") || at != 3 || len(got) != 1 {
			t.Errorf("%.60s: got %d messages, then on line %d: %v", line, len(got), at, err)
		}
	}
}

func TestJSONOfTheLargestMessageReadsBack(t *testing.T) {
	const limit = 1 << 16
	m := client.Message{
		Topic:   strings.Repeat("t", limits.NameLength),
		Value:   make([]byte, limit),
		Headers: make([]client.Header, limits.Headers),
	}
	checkRoundTrip(t, m, limit)
}

func TestWrittenJSONReadsBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	pieces := []string{"a", `"`, `\`, `\ud800`, "\n", "\r", "\t", "\x00", "\x7f", "é", "😀", "\u2028", "\ufffd", "\xff", "\xed\xa0\x80"}
	data := func() []byte {
		if random.IntN(5) == 0 {
			return nil
		}
		b := []byte{}
		for range random.IntN(4) {
			b = append(b, pieces[random.IntN(len(pieces))]...)
		}
		return b
	}
	for range 2000 {
		m := client.Message{Key: data(), Value: data(), Timestamp: time.UnixMilli(int64(random.Uint64()) >> random.IntN(64))}
		for range random.IntN(3) {
			m.Headers = append(m.Headers, client.Header{Key: string(data()), Value: data()})
		}
		checkRoundTrip(t, m, 1024)
	}
}

func FuzzJSON(f *testing.F) {
	f.Add([]byte(`{"offset":1,"timestamp":"2026-03-01T09:00:00Z","key":null,"value":"\ud83d\ude00","headers":[{"key":"k","value_base64":"/w=="}]}`))
	f.Fuzz(func(t *testing.T, line []byte) {
		m, err := parseJSON(line)
		if err != nil {
			return
		}
		if !json.Valid(line) {
			t.Fatal("took what is not JSON")
		}
		checkRoundTrip(t, m, len(line))
	})
}

func checkRoundTrip(t *testing.T, want client.Message, limit int) {
	t.Helper()
	line := AppendJSON(nil, &want)
	read, _, err := readAll(bytes.NewReader(line), Options{JSON: true, MaxMessage: limit})
	if err != nil || len(read) != 1 || !json.Valid(line) {
		t.Fatalf("%.500s: got %d messages, %v", line, len(read), err)
	}
	got := read[0]
	sameTime := got.Timestamp.UnixMilli() == want.Timestamp.UnixMilli()
	got.Timestamp, got.Topic = want.Timestamp, want.Topic
	if !sameTime || !reflect.DeepEqual(got, want) {
		t.Fatalf("%.500s: got %v", line, read[0])
	}
}
