package meta

import (
	"strings"
	"testing"
)

func TestAFileThatIsNoBackupIsToldFromADamagedOne(t *testing.T) {
	wrapped := string(backupFormat.Wrap([]byte("payload")))
	for data, want := range map[string]string{
		"":                            "it is empty",
		"\x1f\x8b\x08\x00 gzipped":    "it does not begin as a Quire backup does",
		"-----BEGIN CERTIFICATE-----": "it does not begin as a Quire backup does",
		wrapped[:len(wrapped)-1]:      "backup is damaged",
	} {
		if _, err := DecodeBackup([]byte(data)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", data, err, want)
		}
	}
}
