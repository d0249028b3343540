package bigquery

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"cloud.google.com/go/bigquery/storage/apiv1/storagepb"
	"google.golang.org/api/googleapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

func hasStatus(err error, code int) bool {
	failure, ok := errors.AsType[*googleapi.Error](err)
	return ok && failure.Code == code
}

// classifyAPI classes an error in reading or changing the schema of a source
// table's changelog, or of the dataset if table is empty.
func (s *Sink) classifyAPI(err error, table string) error {
	if _, classed := errors.AsType[*tideline.SinkError](err); classed {
		return sink.InTable(table, err)
	}
	failure, answered := errors.AsType[*googleapi.Error](err)
	if !answered {
		return s.dataset.Classify(err)
	}
	// BigQuery reports most limits as 403, and tells them apart by their reason.
	limited := slices.ContainsFunc(failure.Errors, func(e googleapi.ErrorItem) bool {
		return e.Reason == "rateLimitExceeded" || e.Reason == "quotaExceeded"
	})
	switch {
	case limited || failure.Code == http.StatusTooManyRequests:
		return &tideline.SinkError{
			Class:    tideline.Transient,
			SlowDown: true,
			Err:      err,
			Hint:     "BigQuery is limiting changes to tables; delivery resumes by itself",
		}
	case failure.Code == http.StatusUnauthorized:
		return sink.NeedsOperator(err, "the worker's credentials were refused for %s %q; renew them",
			s.dataset.Kind, s.dataset.Name)
	case failure.Code == http.StatusForbidden:
		return sink.InTable(table, sink.NeedsOperator(err, "the worker may not read or change "+
			"tables in %s %q; grant it %s", s.dataset.Kind, s.dataset.Name, s.dataset.Role))
	case failure.Code == http.StatusNotFound:
		return sink.NeedsOperator(err, "%s %q does not exist; create it", s.dataset.Kind, s.dataset.Name)
	case failure.Code == http.StatusBadRequest: // the request had names and types, but no row
		return sink.InTable(table,
			sink.NeedsOperator(nil, "BigQuery refuses the table or its view: %q", failure.Message))
	default:
		return s.dataset.Classify(err)
	}
}

// classifyAppend classes the refusal of a request as a whole.
func (s *Sink) classifyAppend(ctx context.Context, err error, a *appendBatch) error {
	table, name := a.rows[0].change.Table, a.target.name
	answer := status.Convert(err)
	unknownColumn := slices.ContainsFunc(answer.Details(), func(detail any) bool {
		storage, ok := detail.(*storagepb.StorageError)
		return ok && storage.GetCode() == storagepb.StorageError_SCHEMA_MISMATCH_EXTRA_FIELDS
	})
	code := answer.Code()
	var mayPass bool
	if s.mayBeLag(ctx, code, name) {
		mayPass = s.refusalTimes.note(name) < maxLag
	}
	switch {
	case unknownColumn:
		err = sink.Transient(err, "BigQuery does not accept a new column of table %q yet, "+
			"which can take minutes; delivery resumes by itself", name)
	case code == codes.NotFound:
		err = sink.Transient(err,
			"BigQuery does not find table %q, which is new or was dropped; delivery resumes by itself", name)
	case code == codes.PermissionDenied && mayPass:
		err = sink.Transient(err, "BigQuery does not let the worker write to table %q yet, "+
			"which is new or was dropped; delivery resumes by itself", name)
	case code == codes.PermissionDenied:
		err = s.mayNotWrite(err, name)
	case mayPass:
		err = sink.Transient(err, "BigQuery table %q takes no rows just now (%s), "+
			"as for some minutes after a change to it; delivery resumes by itself", name, code)
	case code == codes.InvalidArgument, code == codes.FailedPrecondition:
		err = sink.NeedsOperator(err,
			"BigQuery table %q takes no rows of this form (%s); compare its schema with the source's", name, code)
	default:
		return s.dataset.Classify(err)
	}
	s.targets.Forget(table) // so that the retry mends what it can
	refusal := sink.Classify(err)
	refusal.Table = table // even if it passes by itself, since the other tables need not wait
	return refusal
}

// mayBeLag reports whether the Storage Write API gives a code for a table that it
// has yet to catch up with. The tables API knows if a permission is truly missing.
func (s *Sink) mayBeLag(ctx context.Context, code codes.Code, name string) bool {
	if code != codes.PermissionDenied {
		return code == codes.InvalidArgument || code == codes.FailedPrecondition
	}
	granted, err := s.mayWrite(ctx, name)
	return granted || err != nil && !hasStatus(err, http.StatusForbidden)
}

func (s *Sink) mayNotWrite(cause error, name string) error {
	return sink.NeedsOperator(cause, "the worker may not write to BigQuery table %q; grant it %s", name, s.dataset.Role)
}

// maxLag is ample for the Storage Write API to learn of a change to a table,
// which Google says takes minutes.
const maxLag = 10 * time.Minute

// refusalTimes tells a refusal that passes by itself from one that needs an operator.
// They have the same codes, so only time does.
type refusalTimes struct {
	mu      sync.Mutex
	byTable map[string]refusalRun
}

// A refusalRun is a table's refusals with no long pause between them.
type refusalRun struct{ first, last time.Time }

// note takes in a refusal, and returns how long the table's have lasted.
func (l *refusalTimes) note(table string) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byTable == nil {
		l.byTable = make(map[string]refusalRun)
	}
	now, refusals := time.Now(), l.byTable[table]
	if now.Sub(refusals.last) > maxLag {
		refusals.first = now
	}
	refusals.last = now
	l.byTable[table] = refusals
	return now.Sub(refusals.first)
}
