package cli

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

func (a *app) findCommand() *cobra.Command {
	return a.pipelineCommand(&cobra.Command{
		Use:   "find NAME TABLE KEY...",
		Short: "Show what has happened to a row, by its primary key",
		Args:  arguments(3, unlimited),
		Long: "Show a row as the source and a replica have it, with its version, the filter's verdict,\n" +
			"its workflow, its queue and its dead letters. Give the key as values in its order,\n" +
			"as COLUMN=VALUE pairs, or as one JSON object, which can also hold NULL. " +
			"BYTES are\nin base64. Put -- before a negative number.",
		Example: "  tideline keys find shop Orders 7 1001\n" +
			"  tideline keys find shop Orders CustomerId=7 OrderId=1001\n" +
			`  tideline keys find shop Orders '{"CustomerId":"7","OrderId":null}'`,
	}, a.find)
}

func (a *app) find(ctx context.Context, p *pipeline, args []string) error {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	config := p.survey.Pipeline.Settings.Source
	db, err := p.openShaped(ctx)
	if err != nil {
		return err
	}
	defer db.Close()
	tables, err := db.Tables(ctx)
	if err != nil {
		return failf(exitFailed, "%w", preflight.Explain("source.database", config.Database, err))
	}
	table, err := tableNamed(tables, args[0])
	if err != nil {
		return err
	}
	row, err := parseRow(table, args[1:])
	if err != nil {
		return failf(exitBadInput, "%w", err)
	}
	hash := p.survey.Pipeline.KeyHash(row.Row)
	key, err := p.store.Key(ctx, p.name, hash)
	if errors.Is(err, metadata.ErrNotFound) {
		key = metadata.Key{KeyStatus: metadata.KeyStatus{Hash: hash, Table: table.Name}, KeyJSON: row.Key.String()}
	} else if err != nil {
		return p.explain(err)
	}
	view := viewKey(p.name, key)
	story, err := p.tell(ctx, db, table, row, view)
	if err != nil {
		return err
	}
	return a.print(story, renderKeys([]keyView{view}, p.survey.At, paletteOf(a.stdout))+story.render())
}

func tableNamed(tables []schema.Table, name string) (schema.Table, error) {
	var names []string
	for _, table := range tables {
		names = append(names, table.Name)
	}
	if i := indexOfName(names, name); i >= 0 {
		return tables[i], nil
	}
	if nearest, ok := pipelinefile.Nearest(name, names); ok {
		return schema.Table{}, failf(exitNotFound, "the pipeline delivers no table %q; did you mean %q?", name, nearest)
	}
	return schema.Table{}, failf(exitNotFound, "the pipeline delivers no table %q", name)
}

// indexOfName ignores letter case, unless that is what tells two names apart.
func indexOfName(names []string, name string) int {
	if i := slices.Index(names, name); i >= 0 {
		return i
	}
	return slices.IndexFunc(names, func(n string) bool { return strings.EqualFold(n, name) })
}

// parseRow spells a key as the stream's reader does, since its hash depends on that.
func parseRow(table schema.Table, args []string) (rowcodec.Change, error) {
	given, err := keyValues(table.PrimaryKey, args)
	if err != nil {
		return rowcodec.Change{}, fmt.Errorf("the primary key of %s is (%s): %w",
			table.Name, strings.Join(table.PrimaryKey, ", "), err)
	}
	object := map[string]json.RawMessage{}
	for _, column := range table.KeyColumns() {
		if text := given[column.Name]; text == nil {
			object[column.Name] = json.RawMessage("null")
		} else {
			object[column.Name], err = encodeKeyValue(column.Type, *text)
			if err != nil {
				return rowcodec.Change{}, fmt.Errorf("%s: %q is not a value of type %s",
					column.Name, *text, column.Type)
			}
		}
	}
	keys, err := json.Marshal(object)
	if err != nil {
		return rowcodec.Change{}, err
	}
	layout, err := rowcodec.TableLayout(table)
	if err != nil {
		return rowcodec.Change{}, err
	}
	changes, err := new(rowcodec.Encoder).Append(nil, layout,
		&rowcodec.Header{Op: tideline.Delete}, rowcodec.Mod{Keys: keys})
	if err != nil {
		return rowcodec.Change{}, err
	}
	return changes[0], nil
}

// keyValues gives each key column its text, or nil for NULL.
func keyValues(key, args []string) (map[string]*string, error) {
	values := map[string]*string{}
	var object map[string]json.RawMessage
	if len(args) == 1 && strings.HasPrefix(args[0], "{") && json.Unmarshal([]byte(args[0]), &object) == nil {
		for name, value := range object {
			i := indexOfName(key, name)
			if i < 0 {
				return nil, fmt.Errorf("it has no column %q", name)
			}
			var text *string
			if json.Unmarshal(value, &text) != nil { // a number or a Boolean
				text = new(string(value))
			}
			values[key[i]] = text
		}
	} else {
		for _, arg := range args {
			if name, text, ok := strings.Cut(arg, "="); ok && indexOfName(key, name) >= 0 {
				values[key[indexOfName(key, name)]] = &text
			}
		}
		if len(values) == 0 && len(args) == len(key) {
			for i, column := range key {
				values[column] = &args[i]
			}
		}
	}
	if len(values) != len(key) || len(args) > len(key) {
		return nil, errors.New("give one value for each column, all in that order or all as COLUMN=VALUE")
	}
	return values, nil
}

// numericScale is the digits that GoogleSQL's NUMERIC has after the point.
const numericScale = 9

// encodeKeyValue writes what a person typed as Spanner would.
func encodeKeyValue(t tideline.Type, text string) (_ json.RawMessage, err error) {
	switch t {
	case tideline.TypeBool:
		value, err := strconv.ParseBool(text)
		return strconv.AppendBool(nil, value), err
	case tideline.TypeInt64, tideline.TypeEnum:
		var n int64
		n, err = strconv.ParseInt(text, 10, 64)
		text = strconv.FormatInt(n, 10)
	case tideline.TypeFloat32, tideline.TypeFloat64:
		_, err = strconv.ParseFloat(text, 64)
	case tideline.TypeNumeric:
		_, err = strconv.ParseFloat(text, 64)
		if err != nil {
			return nil, err
		}
		n, ok := new(big.Rat).SetString(text)
		if !ok {
			return nil, strconv.ErrSyntax
		}
		if digits, _ := n.FloatPrec(); digits <= numericScale {
			return json.Marshal(n.FloatString(digits))
		}
		err = strconv.ErrRange
	case tideline.TypeBytes:
		_, err = base64.StdEncoding.Strict().DecodeString(text)
	case tideline.TypeDate:
		_, err = time.Parse(time.DateOnly, text)
	case tideline.TypeTimestamp:
		_, err = time.Parse(time.RFC3339Nano, text)
	case tideline.TypeUUID:
		text = strings.ToLower(text)
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(text)
}
