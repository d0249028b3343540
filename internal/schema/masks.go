package schema

import (
	"maps"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
)

// MaskedColumn returns the column that an entry of source.mask is about. The entry may be a path into it.
func MaskedColumn(entry string) string {
	column, _, _ := strings.Cut(entry, ".")
	return column
}

// MasksByColumn returns a table's masks with one entry for each column. One that is
// masked only by paths gets a text that lists them, and begins with a dot.
func MasksByColumn(masks map[string]tideline.Mask) map[string]tideline.Mask {
	byColumn := make(map[string]tideline.Mask)
	for _, entry := range slices.Sorted(maps.Keys(masks)) { // a column comes before its paths
		column, mask := MaskedColumn(entry), masks[entry]
		switch known := byColumn[column]; {
		case column == entry, mask == tideline.MaskPass && known == "":
			byColumn[column] = mask
		case mask == tideline.MaskPass:
		case known == "", known == tideline.MaskPass:
			byColumn[column] = tideline.Mask(entry[len(column):] + " ")
		case IsByPaths(known):
			byColumn[column] += tideline.Mask(entry[len(column):] + " ")
		}
	}
	return byColumn
}

// IsByPaths reports whether a mask from [MasksByColumn] leaves parts of its column plain.
func IsByPaths(mask tideline.Mask) bool { return strings.HasPrefix(string(mask), ".") }
