package spanner

import (
	"regexp"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// postgresNames spells the types as the PostgreSQL dialect's information schema does.
var postgresNames = map[tideline.Type]string{
	tideline.TypeBool: "boolean", tideline.TypeInt64: "bigint",
	tideline.TypeFloat32: "real", tideline.TypeFloat64: "double precision",
	tideline.TypePGNumeric: "numeric", tideline.TypeBytes: "bytea", tideline.TypePGJSONB: "jsonb",
	tideline.TypeString: "character varying", tideline.TypeDate: "date",
	tideline.TypeTimestamp: "timestamp with time zone", tideline.TypeUUID: "uuid",
}

// acceptingTypes lists the scalar types that take a source type's values as they are
// on the wire. The sink creates the first that the dialect has.
func acceptingTypes(t tideline.Type) []tideline.Type {
	switch t {
	case tideline.TypeEnum:
		return []tideline.Type{tideline.TypeInt64, t}
	case tideline.TypeProto:
		return []tideline.Type{tideline.TypeBytes, t}
	case tideline.TypeNumeric, tideline.TypePGNumeric:
		return []tideline.Type{tideline.TypeNumeric, tideline.TypePGNumeric, tideline.TypeString}
	case tideline.TypeJSON, tideline.TypePGJSONB:
		return []tideline.Type{tideline.TypeJSON, tideline.TypePGJSONB, tideline.TypeString}
	case tideline.TypeUUID:
		return []tideline.Type{t, tideline.TypeString}
	case tideline.TypeString:
		return []tideline.Type{t, tideline.TypeUUID}
	default:
		return []tideline.Type{t}
	}
}

// declare returns the SQL type of a new column.
func declare(dialect schema.Dialect, t tideline.Type, key bool) string {
	_, isArray := t.Element()
	candidates := acceptingTypes(replica.Scalar(t))
	if candidates[0] == tideline.TypeUUID && spannerdb.OnEmulator() { // the emulator has no UUID
		candidates = candidates[1:]
	}
	name := string(candidates[0])
	if dialect == schema.GoogleSQL {
		if candidates[0] == tideline.TypeString || candidates[0] == tideline.TypeBytes {
			name += "(MAX)"
		}
		if isArray {
			return "ARRAY<" + name + ">"
		}
		return name
	}
	for _, candidate := range candidates {
		// The dialect does not allow numeric in a key.
		name = postgresNames[candidate]
		if name != "" && (!key || candidate != tideline.TypePGNumeric) {
			break
		}
	}
	if isArray {
		return name + "[]"
	}
	return name
}

// typeArguments matches a length, and the name of a proto or enum.
var typeArguments = regexp.MustCompile(`\([^)]*\)| vector length \d+|<[^<>]*\.[^<>]*>`)

// parseType reads the information schema's spanner_type.
func parseType(dialect schema.Dialect, text string) tideline.Type {
	text = typeArguments.ReplaceAllString(text, "")
	if dialect == schema.GoogleSQL {
		return tideline.Type(text)
	}
	if element, isArray := strings.CutSuffix(text, "[]"); isArray {
		return "ARRAY<" + parseType(dialect, element) + ">"
	}
	if text == "spanner.commit_timestamp" {
		return tideline.TypeTimestamp
	}
	for t, name := range postgresNames {
		if name == text {
			return t
		}
	}
	return tideline.Type(text)
}
