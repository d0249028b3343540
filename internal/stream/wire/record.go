// Package wire is the [stream.Source] on Spanner. It queries a change stream over gRPC
// and decodes its records from the wire, in both dialects and both partition modes.
package wire

import (
	"errors"
	"fmt"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// ErrMalformed marks a record that cannot be decoded. Errors that wrap it hold
// no row data.
var ErrMalformed = errors.New("malformed change stream record")

var errUnknownKind = errors.New("it is of no kind that this version of Tideline knows")

// dataFields are the scalar fields of a data record, in any wire form.
type dataFields struct {
	commitTime  time.Time
	transaction tideline.Transaction
	table       string
	modType     string
	captureType string
}

func (f *dataFields) header() (rowcodec.Header, error) {
	h := rowcodec.Header{CommitTime: f.commitTime, Transaction: f.transaction, Capture: f.captureType}
	if f.table == "" || f.transaction.ID == "" || f.transaction.Sequence == "" {
		return h, errors.New("its table, transaction ID or record sequence is missing")
	}
	switch f.modType {
	case "INSERT":
		h.Op = tideline.Insert
	case "DELETE":
		h.Op = tideline.Delete
	case "UPDATE":
		h.Op = tideline.Update
		// Of a capture type that is not known, only "partial" is safe to assume.
		h.Partial = f.captureType != "NEW_ROW" && f.captureType != "NEW_ROW_AND_OLD_VALUES"
	default:
		return h, fmt.Errorf("mod type %.40q is not known", f.modType)
	}
	return h, nil
}

func validate(r *stream.Record) error {
	if r.Time.Unix() <= 0 {
		return errors.New("it has no timestamp")
	}
	if r.Kind == stream.Children && len(r.Partitions) == 0 {
		return errors.New("it lists no child partition")
	}
	for _, p := range r.Partitions {
		if p.Token == "" {
			return errors.New("it announces a partition without a token")
		}
	}
	return nil
}
