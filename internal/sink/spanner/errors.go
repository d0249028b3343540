package spanner

import (
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// rowFaults are the FAILED_PRECONDITION errors that are about a row. The code
// also stands for a database that is not ready, or whose encryption key is disabled.
var rowFaults = []string{
	"constraint", "foreign key", "be null", "not null", "null value", "size limit", "too large", "too long",
	"invalid value", "could not parse", "in the future",
}

// classifyCommit knows the codes that Spanner uses for a row that it refuses.
func (d *database) classifyCommit(err error) error {
	if _, classed := errors.AsType[*tideline.SinkError](err); classed || err == nil {
		return err
	}
	switch code := status.Code(err); {
	case code == codes.FailedPrecondition && cloud.Mentions(err, "transaction id"):
		return sink.Transient(err, "Spanner lost a transaction; the write is tried again")
	case code == codes.FailedPrecondition &&
		cloud.Mentions(err, rowFaults...), code == codes.AlreadyExists, lacksParent(err):
		return sink.BadChange(err, "the change breaks a constraint or a length limit of the target table (%s)", code)
	default:
		return d.Classify(err)
	}
}

// lacksParent reports whether a commit failed on an interleaving or a foreign key.
func lacksParent(err error) bool {
	code := status.Code(err)
	return code == codes.NotFound && cloud.Mentions(err, "parent row", "parent table") ||
		code == codes.FailedPrecondition && cloud.Mentions(err, "foreign key")
}

// schemaMoved reports whether a column or table may have been dropped or altered
// since it was described.
func schemaMoved(err error) bool {
	code := status.Code(err)
	return code == codes.NotFound && !lacksParent(err) ||
		code == codes.FailedPrecondition && cloud.Mentions(err, "invalid value", "could not parse")
}

var errOverLimit = errors.New("over Spanner's limits for a commit")

// overLimit reports whether a commit was too large. Spanner also counts index
// entries, so it can say so of one that passed the sink's own count.
func overLimit(err error) bool {
	return errors.Is(err, errOverLimit) || cloud.Oversized(err) ||
		status.Code(err) == codes.InvalidArgument &&
			cloud.Mentions(err, "too many mutations", "maximum total bytes", "resource limits exceeded")
}
