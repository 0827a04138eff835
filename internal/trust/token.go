package trust

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"strings"
)

// A Hash is all that servers keep of a token. Tokens are random and long, so a slow or
// salted one would add nothing.
type Hash [sha256.Size]byte

// NewToken returns a secret with 130 random bits. Its prefix helps scanners find one that has leaked.
func NewToken() string { return "quire_" + rand.Text() }

// HashToken returns a secret's hash.
func HashToken(secret string) Hash { return sha256.Sum256([]byte(secret)) }

// parseHash keeps the text out of its error, since it may be the token itself.
func parseHash(text string) (*Hash, error) {
	raw, err := hex.DecodeString(strings.TrimSpace(text))
	if err != nil || len(raw) != sha256.Size {
		return nil, errors.New("it should hold a token's SHA-256 hash, as 64 hexadecimal digits")
	}
	return (*Hash)(raw), nil
}
