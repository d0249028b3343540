package replica

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Separator stands between the parts of an encoded key.
const Separator = "#"

// KeysPerPage is how many keys a replica lists in one read. Its caller may
// pause for long between two keys, so no read stays open meanwhile.
const KeysPerPage = 1000

// These cannot result from escaping, where % is followed by two hex digits.
const (
	nullPart  = "%null"
	emptyPart = "%empty"
	noParts   = "%singleton"
)

// EncodeKey spells a key so that different keys of a table differ, and the
// result is a valid Firestore ID and a readable Bigtable row key.
func EncodeKey(key tideline.Key) (string, error) {
	if len(key) == 0 {
		return noParts, nil
	}
	parts := make([]string, len(key))
	for i, part := range key {
		if IsNull(part.Value) {
			parts[i] = nullPart
			continue
		}
		text, err := Text(part.Value)
		if err != nil {
			return "", sink.BadChange(err, "key column %q has a malformed value", part.Name)
		}
		parts[i] = Escape(Canonical(part.Type, text))
	}
	return strings.Join(parts, Separator), nil
}

// Escape percent-encodes %, #, / and control characters, and also a leading
// dot or underscore, with which Firestore's reserved IDs begin.
func Escape(text string) string {
	if text == "" {
		return emptyPart
	}
	var escaped []byte
	done := 0
	for i := range len(text) {
		c := text[i]
		if c == '%' || c == '#' || c == '/' || c < ' ' || c == 0x7f || i == 0 && (c == '.' || c == '_') {
			escaped = fmt.Appendf(append(escaped, text[done:i]...), "%%%02X", c)
			done = i + 1
		}
	}
	return string(escaped) + text[done:]
}

// DecodeKey reverses [EncodeKey], and refuses any path that it would not write.
func DecodeKey(columns []tideline.Column, path string) (tideline.Key, error) {
	parts := strings.Split(path, Separator)
	key := make(tideline.Key, min(len(columns), len(parts)))
	for i := range key {
		key[i] = Cell{Column: columns[i], Value: Null}
		switch parts[i] {
		case nullPart:
			continue
		case emptyPart:
			parts[i] = ""
		}
		// A bad part stays NULL, which fails the comparison below.
		if text, err := url.PathUnescape(parts[i]); err == nil && isValue(columns[i].Type, text) {
			key[i].Value = FromText(columns[i].Type, text)
		}
	}
	if again, err := EncodeKey(key); err != nil || again != path || len(key) != len(columns) {
		return nil, sink.NeedsOperator(&sink.StrayRow{ID: path},
			"the target has a row whose ID is not a key of its table; remove that row")
	}
	return key, nil
}

var (
	numericText = regexp.MustCompile(`^-?(0|[1-9]\d{0,28})(\.\d{1,9})?$`)
	uuidText    = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)
)

// isValue reports whether Spanner could give text for a key column of the type.
// It refuses a whole read for one key that it could not.
func isValue(t tideline.Type, text string) bool {
	switch t {
	case tideline.TypeBool:
		return text == "true" || text == "false"
	case tideline.TypeInt64, tideline.TypeEnum:
		n, err := strconv.ParseInt(text, 10, 64)
		return err == nil && strconv.FormatInt(n, 10) == text
	case tideline.TypeFloat32, tideline.TypeFloat64:
		_, err := strconv.ParseFloat(text, FloatBits(t))
		return err == nil
	case tideline.TypeNumeric:
		return numericText.MatchString(text)
	case tideline.TypeBytes, tideline.TypeProto:
		data, err := base64.StdEncoding.DecodeString(text)
		return err == nil && base64.StdEncoding.EncodeToString(data) == text
	case tideline.TypeDate:
		at, err := time.Parse(time.DateOnly, text)
		return err == nil && at.Year() > 0
	case tideline.TypeTimestamp:
		at, err := time.Parse(time.RFC3339Nano, text)
		return err == nil && at.Year() > 0
	case tideline.TypeUUID:
		return uuidText.MatchString(text)
	default:
		return true
	}
}

// A Digest identifies a row's version record. At 160 bits, a collision cannot be found.
type Digest [20]byte

// DigestOf hashes the names of a row, such as its pipeline, table and path.
func DigestOf(names ...string) Digest {
	buffer := make([]byte, 0, 128)
	for _, name := range names {
		buffer = append(binary.AppendUvarint(buffer, uint64(len(name))), name...)
	}
	sum := sha256.Sum256(buffer)
	return Digest(sum[:len(Digest{})])
}

// Paths encodes each key.
func Paths(keys []tideline.Key) ([]string, error) {
	paths := make([]string, len(keys))
	for i, key := range keys {
		var err error
		paths[i], err = EncodeKey(key)
		if err != nil {
			return nil, err
		}
	}
	return paths, nil
}
