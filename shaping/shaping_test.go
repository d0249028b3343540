package shaping_test

import (
	"encoding/json"
	"fmt"
	"log"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/shaping"
)

func order(id, values string) tideline.Change {
	columns := []tideline.Column{
		{Name: "Id", Type: tideline.TypeInt64},
		{Name: "State", Type: tideline.TypeString},
		{Name: "Email", Type: tideline.TypeString},
	}
	return tideline.Change{
		ID: id, Table: "Orders", Op: tideline.Insert, Columns: columns, New: tideline.Values(values),
		Key: tideline.Key{{Column: columns[0], Value: json.RawMessage(`"` + id + `"`)}},
	}
}

func Example() {
	shaper, err := shaping.New(shaping.Options{
		Where: map[string]string{"Orders": "row.State == 'PAID'"},
		Mask:  map[string]map[string]tideline.Mask{"Orders": {"Email": tideline.MaskRedact}},
	})
	if err != nil {
		log.Fatal(err)
	}
	shaped, err := shaper.Apply([]tideline.Change{
		order("1", `{"Email": "a@example.com", "State": "OPEN"}`),
		order("2", `{"Email": "b@example.com", "State": "PAID"}`),
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, c := range shaped {
		fmt.Println(c.Key, string(c.New))
	}
	// Output: {"Id":"2"} {"Email":null,"State":"PAID"}
}

func TestAShapeThatCannotWorkIsRefused(t *testing.T) {
	for want, options := range map[string]shaping.Options{
		"line 1, column":      {Where: map[string]string{"Orders": "row.State ="}},
		"needs a Key":         {Mask: map[string]map[string]tideline.Mask{"Orders": {"Email": tideline.MaskHash}}},
		"want redact or hash": {Mask: map[string]map[string]tideline.Mask{"Orders": {"Email": ""}}},
	} {
		_, err := shaping.New(options)
		require.ErrorContains(t, err, want)
	}
}

func TestAFailureNamesItsChange(t *testing.T) {
	shaper, err := shaping.New(shaping.Options{Where: map[string]string{"Orders": "int(row.State) > 0"}})
	require.NoError(t, err)
	for _, values := range []string{`{"State":"x"}`, `{"State":`} {
		_, err = shaper.Apply([]tideline.Change{order("1", `{"State":"1"}`), order("2", values)})
		var refusal *tideline.SinkError
		require.ErrorAs(t, err, &refusal)
		require.Equal(t, []any{tideline.BadChange, "2"}, []any{refusal.Class, refusal.ChangeID})
	}
}

func TestAFilterTellsNumbersApartThatADoubleCannot(t *testing.T) {
	shaper, err := shaping.New(shaping.Options{Where: map[string]string{"Orders": "row.Tenant == 9007199254740993"}})
	require.NoError(t, err)
	changes := []tideline.Change{
		order("1", `{"Tenant":"9007199254740992"}`), order("2", `{"Tenant":"9007199254740993"}`),
	}
	for i := range changes {
		changes[i].Columns = append(changes[i].Columns, tideline.Column{Name: "Tenant", Type: tideline.TypeNumeric})
	}
	shaped, err := shaper.Apply(changes)
	require.NoError(t, err)
	require.Equal(t, changes[1:], shaped)
}
