package kafka

import (
	"encoding/binary"
	"math/rand/v2"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/internal/limits"
)

type noQuota struct{}

func (noQuota) ReserveElements(int) bool { return true }

// fill gives every field of a request a random value.
func fill(v reflect.Value, rng *rand.Rand) {
	switch v.Kind() {
	case reflect.Struct:
		if tags, ok := reflect.TypeAssert[*kmsg.Tags](v.Addr()); ok {
			tags.Set(99, []byte("unknown"))
			return
		}
		for _, field := range v.Fields() {
			fill(field, rng)
		}
	case reflect.Pointer:
		if rng.IntN(2) == 0 {
			v.Set(reflect.New(v.Type().Elem()))
			fill(v.Elem(), rng)
		}
	case reflect.Slice:
		if n := rng.IntN(4); n > 0 {
			v.Set(reflect.MakeSlice(v.Type(), n-1, n-1))
		}
		fallthrough
	case reflect.Array:
		for i := range v.Len() {
			fill(v.Index(i), rng)
		}
	case reflect.String:
		v.SetString(strings.Repeat("s", rng.IntN(200)))
	case reflect.Bool:
		v.SetBool(rng.IntN(2) == 0)
	case reflect.Uint8:
		v.SetUint(rng.Uint64())
	default:
		v.SetInt(rng.Int64())
	}
}

// eachRequest yields random requests of every advertised version, each with its frame.
func eachRequest(each int, visit func(kmsg.Request, []byte)) {
	for key, api := range apis {
		rng := rand.New(rand.NewPCG(uint64(key), 1))
		for version := api.minVersion; version <= api.maxVersion; version++ {
			for range each {
				request := key.Request()
				fill(reflect.ValueOf(request).Elem(), rng)
				request.SetVersion(version)
				visit(request, kmsg.NewRequestFormatter(kmsg.FormatterClientID("c")).AppendRequest(nil, request, 1)[4:])
			}
		}
	}
}

func decodeFrame(frame []byte) error {
	h, rest, ok := readHeader(frame)
	if !ok {
		return errMalformed
	}
	_, _, err := decode(h, rest, noQuota{})
	return err
}

func TestEachLayoutEndsExactlyWhereTheLibrarysEncodingDoes(t *testing.T) {
	eachRequest(30, func(request kmsg.Request, frame []byte) {
		name, version := kmsg.NameForKey(request.Key()), request.GetVersion()
		if err := decodeFrame(frame); err != nil {
			t.Fatalf("%s version %d: %v", name, version, err)
		}
		_, rest, _ := readHeader(frame)
		if len(rest) == 0 {
			return
		}
		if _, _, err := check(rest[:len(rest)-1], apis[kmsg.Key(request.Key())], version, request.IsFlexible()); err == nil {
			t.Fatalf("the layout of %s version %d ends early", name, version)
		}
	})
}

func allocatedBy(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestARequestOfFalseOrCountlessElementsIsRefusedWithoutMemory(t *testing.T) {
	const size = limits.FrameBytes - 100
	metadata := func(version byte, body ...byte) []byte {
		return append(append([]byte{0, byte(kmsg.Metadata), 0, version, 0, 0, 0, 1, 0, 0}, body...), make([]byte, size)...)
	}
	for name, frame := range map[string][]byte{
		"a false length":  metadata(1, binary.BigEndian.AppendUint32(nil, size)...),
		"empty names":     metadata(1, binary.BigEndian.AppendUint32(nil, size/2)...),
		"countless tags":  metadata(9, binary.AppendUvarint(nil, size/2)...),
		"a tag of others": metadata(9, binary.AppendUvarint([]byte{1, 1}, size/2)...),
	} {
		var err error
		if took := allocatedBy(func() { err = decodeFrame(frame) }); err == nil || took > 1<<20 {
			t.Errorf("%s took %d bytes, and gave %v", name, took, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	eachRequest(1, func(_ kmsg.Request, frame []byte) { f.Add(frame) })
	f.Fuzz(func(t *testing.T, frame []byte) {
		// The fuzzer's own goroutines allocate too.
		if took := allocatedBy(func() { _ = decodeFrame(frame) }); took > 1<<20+200*uint64(len(frame)) {
			t.Errorf("a frame of %d bytes took %d", len(frame), took)
		}
	})
}

func TestTheSecretIsFoundInEachMechanism(t *testing.T) {
	for _, c := range []struct{ mechanism, message, want string }{
		{plain, "\x00anybody\x00secret", "secret"},
		{plain, "secret", ""},
		{oauthBearer, "n,,\x01auth=Bearer secret\x01\x01", "secret"},
		{oauthBearer, "n,a=ada,\x01host=h\x01auth=bearer secret\x01x=y\x01\x01", "secret"},
		{oauthBearer, "n,,\x01auth=Basic secret\x01\x01", ""},
	} {
		if got := secretIn(c.mechanism, c.message); got != c.want {
			t.Errorf("%s %q: got %q", c.mechanism, c.message, got)
		}
	}
}
