// Package authtoken makes access tokens, and the hashes by which servers know them.
package authtoken

import (
	"crypto/rand"
	"crypto/sha256"
)

// A Hash is all that servers keep of a token. Tokens are random and long, so a slow or salted hash would add nothing.
type Hash [sha256.Size]byte

// New returns a token with 130 random bits. Its prefix helps scanners find one that has leaked.
func New() string { return "quire_" + rand.Text() }

// HashOf returns a token's hash.
func HashOf(token string) Hash { return sha256.Sum256([]byte(token)) }
