package memory

import (
	"fmt"
	"regexp"
	"strings"
)

// The statements that the metadata's schema is made of.
var (
	createTable = regexp.MustCompile(`(?s)^CREATE TABLE IF NOT EXISTS (\w+) \((.*)\) PRIMARY KEY \((.*)\)$`)
	addColumn   = regexp.MustCompile(`^ALTER TABLE (\w+) ADD COLUMN IF NOT EXISTS (.*)$`)
	createIndex = regexp.MustCompile(`^CREATE INDEX IF NOT EXISTS (\w+) ON (\w+) \((.*)\)$`)
)

func parse(ddl []string) (tables, error) {
	ts := make(tables)
	for _, statement := range ddl {
		if m := createTable.FindStringSubmatch(statement); m != nil {
			t := &table{name: m[1], columns: make(map[string]int), indexes: make(map[string][]int)}
			for definition := range strings.SplitSeq(m[2], ",") {
				t.addColumn(definition)
			}
			t.key = t.placesOf(m[3])
			ts[t.name] = t
		} else if m := addColumn.FindStringSubmatch(statement); m != nil && ts[m[1]] != nil {
			ts[m[1]].addColumn(m[2])
		} else if m := createIndex.FindStringSubmatch(statement); m != nil && ts[m[2]] != nil {
			ts[m[2]].indexes[m[1]] = ts[m[2]].placesOf(m[3])
		} else {
			return nil, fmt.Errorf("cannot apply %q", statement)
		}
	}
	return ts, nil
}

func (t *table) addColumn(definition string) {
	place := len(t.columns)
	t.columns[strings.Fields(definition)[0]] = place
	if strings.Contains(definition, "NOT NULL") {
		t.required = append(t.required, place)
	}
}

func (t *table) placesOf(list string) (places []int) {
	for name := range strings.SplitSeq(list, ",") {
		places = append(places, t.columns[strings.TrimSpace(name)])
	}
	return places
}
