package shape

import (
	"fmt"
	"maps"
	"math/big"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

var numberColumns = []tideline.Column{
	{Name: "Id", Type: "INT64"},
	{Name: "N", Type: "INT64"},
	{Name: "D", Type: tideline.TypeNumeric},
	{Name: "P", Type: tideline.TypePGNumeric},
	{Name: "F", Type: "FLOAT64"},
	{Name: "Ds", Type: "ARRAY<NUMERIC>"},
	{Name: "Ns", Type: "ARRAY<INT64>"},
	{Name: "Doc", Type: "JSON"},
	{Name: "S", Type: "STRING"},
}

// verdict is "true", "false" or "fails".
func verdict(t require.TestingT, where, row string) string {
	c := change(tideline.Insert, row, "")
	c.Columns = numberColumns
	kept, err := shapeOf(where, nil).Apply([]rowcodec.Change{{Change: c}}, false)
	require.NoError(t, err)
	if len(kept) == 1 && IsUndecided(&kept[0].Change) {
		return "fails"
	}
	return strconv.FormatBool(len(kept) == 1)
}

func TestNoNumberInAConditionIsRounded(t *testing.T) {
	const row = `{"D":"9007199254740993","Doc":"{\"n\":9007199254740993,\"i\":1,\"l\":[0.1,2]}",` +
		`"Ds":["0.1","9007199254740993",null],` +
		`"F":0.1,"N":"9007199254740993","Ns":["9007199254740993"],` +
		`"P":"0.30000000000000000000000000000000000001","S":"1.5 é"}`
	for want, conditions := range map[string][]string{
		"true": {
			"row.D == 9007199254740993", "row.D == 9007199254740993.0",
			"9007199254740993 == row.D", "row.N == 9007199254740993.0",
			"row.D == row.N", "row.D == double(row.N)",
			"row.D == double('9007199254740993')", "row.D == 9007199254740993u",
			"row.D in [1, 2.5, 9007199254740993]",
			"row.D in {9007199254740993: 'a'}", "{9007199254740993: true}[row.D]",
			"9007199254740993 in row.Ds", "row.Ns == [9007199254740993.0]",
			"row.Ds.exists(d, d == 0.1)", "row.Ns.exists_one(n, n > 0.5)",
			"row.Doc.n == 9007199254740993", "row.Doc.l == [0.1, 2]",
			"row.Doc.l[row.Doc.i] == 2", "row.Doc.i / 2 == 0.5",
			"row.P > 0.3", "row.P < 99999999999999999999999999999",
			"row.N > -9223372036854775808", "row.N < 0xFFFFFFFFFFFFFFFFF",
			"0.1 + 0.2 == 0.3", "row.D + 1 == 9007199254740994", "row.D % 2 == 1",
			"-row.D < -9007199254740992", "row.D / 3 * 3 == row.D",
			"7 / 2 == 3", "7.0 / 2 == 3.5", "row.D / 0.0 > 1e400",
			"int(row.D) == row.N", "string(row.D) == '9007199254740993'",
			"row.F == 0.1", "row.F < 1", "row.F * 2.0 == 0.2",
			"row.F in row.Ds", "size(row.S) == 5.0", "type(row.D) == double",
			"row.S == '1.5 é' && row.D > 1.5 // 2.5 '\n && row.S != r'\\' && row.P < .5 && row.S < \"2.5\\\"\"",
		},
		"false": {
			"row.D == 9007199254740992", "row.D == 9007199254740992.0",
			"row.N == 9007199254740992.0", "row.N <= 9007199254740992.5",
			"row.D in [9007199254740992]", "9007199254740992 in row.Ds",
			"9007199254740992.0 in row.Ns", "row.Doc.n == 9007199254740992",
			"row.P == 0.3", "row.D == double(9007199254740992)", "row.F > 0.1", "row.Doc.l == 0.1", "row.Ds[2] != 1.5",
		},
		"fails": {
			"row.D == 'a'", "row.Doc.l < 1.5", "row.D < 1e9999", "row.D % 0 == 1", "int(row.D * row.D) > 0",
			"[1e4000].map(a, a * a).map(a, a * a)[0] > 0",
		},
	} {
		for _, where := range conditions {
			assert.Equal(t, want, verdict(t, where, row), where)
		}
	}
}

// drawNear returns the text of a number that is close to a point where doubles lose digits.
func drawNear(t *rapid.T, center *big.Int, places int) string {
	unit := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(places)), nil)
	step := new(big.Rat).SetFrac(big.NewInt(rapid.Int64Range(-2, 2).Draw(t, "step")), unit)
	return step.Add(step, new(big.Rat).SetInt(center)).FloatString(places)
}

func TestAComparisonOfNumbersAgreesWithMathBig(t *testing.T) {
	holds := map[string][]int{"==": {0}, "!=": {-1, 1}, "<": {-1}, "<=": {-1, 0}, ">": {1}, ">=": {0, 1}}
	rapid.Check(t, func(t *rapid.T) {
		center := big.NewInt(rapid.SampledFrom([]int64{0, 1, 1 << 53, -1 << 53, 1 << 62, 1<<63 - 3}).Draw(t, "center"))
		n := drawNear(t, center, 0)
		d := drawNear(t, center, 9)
		p := drawNear(t, center, 40)
		whole := drawNear(t, center, 0)
		fraction := drawNear(t, center, rapid.SampledFrom([]int{1, 9, 40}).Draw(t, "places"))
		f, _ := new(big.Float).SetInt(center).Float64()
		row := fmt.Sprintf(`{"D":%q,"Doc":"{\"a\":[%s]}","Ds":[%[1]q],"F":%[3]v,"N":%q,"P":%q}`, d, p, f, n, p)
		values := map[string]string{
			"row.N":               n,
			"row.D":               d,
			"row.P":               p,
			"row.Ds[0]":           d,
			"row.Doc.a[0]":        p,
			"row.F":               new(big.Float).SetFloat64(f).Text('f', 0),
			whole:                 whole,
			whole + ".0":          whole,
			whole + "0e-1":        whole,
			fraction:              fraction,
			"(row.D + 0.1 - 0.1)": d,
		}
		for _, left := range slices.Sorted(maps.Keys(values)) {
			right := rapid.SampledFrom(slices.Sorted(maps.Keys(values))).Draw(t, "right")
			a, _ := new(big.Rat).SetString(values[left])
			b, _ := new(big.Rat).SetString(values[right])
			operator := rapid.SampledFrom(slices.Sorted(maps.Keys(holds))).Draw(t, "operator")
			for where, want := range map[string]bool{
				left + operator + right:           slices.Contains(holds[operator], a.Cmp(b)),
				left + " in [0.5, " + right + "]": a.Cmp(b) == 0,
			} {
				require.Equal(t, strconv.FormatBool(want), verdict(t, where, row), "%s on %s", where, row)
			}
		}
	})
}
