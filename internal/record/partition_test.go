package record

import "testing"

func TestKeysLandWhereKafkasJavaClientPutsThem(t *testing.T) {
	// The hashes that Kafka's own tests expect of its Java implementation.
	for key, hash := range map[string]int32{
		"21":                         -973932308,
		"abc":                        479470107,
		"foobar":                     -790332482,
		"a-little-bit-long-string":   -985981536,
		"a-little-bit-longer-string": -1486304829,
		"lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8": -58897971,
	} {
		if got := int32(murmur2([]byte(key))); got != hash {
			t.Errorf("murmur2(%q) = %d, want %d", key, got, hash)
		}
		if got, want := Partition([]byte(key), 1000), hash&0x7fffffff%1000; got != want {
			t.Errorf("Partition(%q, 1000) = %d, want %d", key, got, want)
		}
	}
	// Partitions of 1,000 that kafka-python's tests record from the Java client.
	// They add the empty key and tails of one byte.
	for key, want := range map[string]int32{"": 681, "a": 524, "ab": 434, "123456789": 566} {
		if got := Partition([]byte(key), 1000); got != want {
			t.Errorf("Partition(%q, 1000) = %d, want %d", key, got, want)
		}
	}
}
