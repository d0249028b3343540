package catalog

import (
	"encoding/hex"
	"strings"

	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

const (
	// PostgreSQL's parser silently cuts longer identifiers; GoogleSQL's go to 128.
	maxNameBytes = 63
	// nameDigestBytes of a name's hash keep shortened names apart.
	nameDigestBytes = 4
)

// Shorten returns a name that PostgreSQL's parser keeps whole.
func Shorten(name string) string {
	if len(name) <= maxNameBytes {
		return name
	}
	return WithDigest(name)
}

// WithDigest returns another name, which fits PostgreSQL and begins like this one.
func WithDigest(name string) string {
	digest := replica.DigestOf(name)
	suffix := "_" + hex.EncodeToString(digest[:nameDigestBytes])
	return strings.ToValidUTF8(name[:min(len(name), maxNameBytes-len(suffix))], "") + suffix
}
