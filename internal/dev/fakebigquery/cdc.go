package fakebigquery

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	rest "google.golang.org/api/bigquery/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// This file has the rules of Google's page on change data capture.

const (
	changeType     = "_CHANGE_TYPE"
	sequenceNumber = "_CHANGE_SEQUENCE_NUMBER"
	// deleteMemory is how long a delete keeps an earlier upsert from taking effect.
	deleteMemory = 48 * time.Hour
)

var (
	pseudoColumns = []*rest.TableFieldSchema{{Name: changeType, Type: "STRING"}, {Name: sequenceNumber, Type: "STRING"}}
	sequenceForm  = regexp.MustCompile(`^[0-9A-Fa-f]{1,16}(/[0-9A-Fa-f]{1,16}){0,3}$`)
	intervalForm  = regexp.MustCompile(`^\d+-\d+ \d+ \d+:\d+:\d+$`)
	keyTypes      = []string{"BIGNUMERIC", "BOOLEAN", "BYTES", "DATE", "INTEGER", "NUMERIC", "STRING", "TIMESTAMP"}
)

// A version is the change that has won for a key. Its row is nil if that is a delete.
type version struct {
	row      Row
	sequence []uint64
	at       time.Time
}

func (t *table) key() []string {
	if t.TableConstraints == nil || t.TableConstraints.PrimaryKey == nil {
		return nil
	}
	return t.TableConstraints.PrimaryKey.Columns
}

func (t *table) checkKey() *refusal {
	if len(t.key()) > 16 || t.MaxStaleness != "" && !intervalForm.MatchString(t.MaxStaleness) {
		return invalid("Too many primary key columns, or an invalid max_staleness")
	}
	for _, name := range t.key() {
		field := findField(t.Schema.Fields, name)
		if field == nil || field.Mode == "REPEATED" || !slices.Contains(keyTypes, field.Type) {
			return invalid("Column %q cannot be part of a primary key", name)
		}
	}
	return nil
}

// admitChanges checks a request whose rows have a change type, or have none.
func (c *connection) admitChanges(t *table, hasChanges bool) error {
	if c.hasChanges == nil {
		c.hasChanges = &hasChanges
	}
	switch {
	case *c.hasChanges != hasChanges:
		return status.Error(codes.InvalidArgument, "A connection cannot mix rows with and without "+changeType)
	case hasChanges && (t.key() == nil || len(t.Schema.Fields) > 2000):
		return status.Error(codes.InvalidArgument, "The table has no primary key, or more than 2,000 columns")
	default:
		return nil
	}
}

// checkChange checks a row that has a change type.
func (t *table) checkChange(row Row) error {
	sequence, _ := row[sequenceNumber].(string)
	switch {
	case row[changeType] != "UPSERT" && row[changeType] != "DELETE":
		return errors.New("invalid " + changeType)
	case !sequenceForm.MatchString(sequence):
		return errors.New("invalid " + sequenceNumber)
	case slices.ContainsFunc(t.key(), func(name string) bool { return row[name] == nil }):
		return errors.New("a primary key column is NULL")
	default:
		return nil
	}
}

// apply replaces or removes whole rows. The greater sequence number wins, and on a tie the later arrival.
func (t *table) apply(changes []Row, now time.Time) {
	if t.versions == nil {
		t.versions = make(map[string]version)
	}
	for _, row := range changes {
		next := version{row: row, at: now}
		for section := range strings.SplitSeq(row[sequenceNumber].(string), "/") {
			n, _ := strconv.ParseUint(section, 16, 64) // its form has been checked
			next.sequence = append(next.sequence, n)
		}
		var key string
		for _, name := range t.key() {
			key += fmt.Sprintf("%q ", fmt.Sprint(row[name]))
		}
		if row[changeType] == "DELETE" {
			next.row = nil
		}
		delete(row, changeType)
		delete(row, sequenceNumber)
		last := t.versions[key]
		isForgotten := last.row == nil && now.Sub(last.at) > deleteMemory
		if isForgotten || slices.Compare(next.sequence, last.sequence) >= 0 {
			t.versions[key] = next
		}
	}
}

func (t *table) currentRows() (rows []Row) {
	for _, key := range slices.Sorted(maps.Keys(t.versions)) {
		if row := t.versions[key].row; row != nil {
			rows = append(rows, row)
		}
	}
	return rows
}

// Age makes all the upserts and deletes so far older by a time.
func (d *Dataset) Age(by time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, t := range d.tables {
		for key, v := range t.versions {
			v.at = v.at.Add(-by)
			t.versions[key] = v
		}
	}
}
