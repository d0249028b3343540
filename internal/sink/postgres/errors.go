package postgres

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// SQLSTATE codes and classes, from the appendix "PostgreSQL Error Codes".
const (
	protocolViolation = "08P01"
	invalidText       = "22P02"
	untranslatable    = "22P05"
	brokenNotNull     = "23502"
	brokenForeignKey  = "23503"
	duplicateKey      = "23505"
	brokenCheck       = "23514"
	brokenExclusion   = "23P01"
	readOnly          = "25006"
	schemaClass       = "42"
	lacksPrivilege    = "42501"
	reservedName      = "42939"
	limitExceeded     = "54000"
	unreadyObject     = "55000"
	lockNotAvailable  = "55P03"
)

var (
	// passing errors end with no one's help: a lost connection, a transaction that timed out or
	// was rolled back, an object in use, a lock, a shutdown or cancellation, and too old a snapshot.
	passing = []string{"08", "25P03", "25P04", "40", "55006", lockNotAvailable, "57", "72"}
	// routineClasses are the failures of a trigger or a function.
	routineClasses = []string{"09", "20", "27", "2F", "38", "39"}
)

const (
	refusedLogin = "PostgreSQL refuses the login; check the user in sink.url, and sink.passwordSecret"
	isReadOnly   = "the PostgreSQL database is read-only, as a standby is; " +
		"unless a failover is under way, point sink.url at the primary"
)

// errOutdated ends a write that may have gone by an old description of a table.
var errOutdated = sink.Transient(nil, "a target table's definition changed during a write; the write is tried again")

// hasCode reports whether err is the server's, with one of the codes or in one of the classes.
func hasCode(err error, codes ...string) bool {
	failure, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.ContainsFunc(codes, func(code string) bool { return strings.HasPrefix(failure.Code, code) })
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func classify(err error) error {
	if err == nil || is[*tideline.SinkError](err) {
		return err
	}
	failure, ok := errors.AsType[*pgconn.PgError](err)
	if !ok {
		return classifyConnection(err)
	}
	switch code := failure.Code; {
	case code == protocolViolation:
		return classifyPooler(err, failure.Message)
	case hasCode(err, "21", "22", "23", "44", "54", "P0"):
		return classifyChange(err, failure)
	case hasCode(err, "28"):
		return sink.NeedsOperator(err, refusedLogin)
	case hasCode(err, "3D"):
		return sink.NeedsOperator(err, "the database in sink.url does not exist; create it")
	case code == lacksPrivilege:
		return sink.NeedsOperator(err, "the PostgreSQL user lacks a privilege; `tideline check` names it")
	case code == reservedName:
		return sink.NeedsOperator(err, "PostgreSQL keeps schema names that begin with pg_ for itself; use sink.rename")
	case code == readOnly:
		return sink.NeedsOperator(err, isReadOnly)
	case hasCode(err, "53100"):
		return sink.NeedsOperator(err, "PostgreSQL's disk is full; make room, and delivery resumes by itself")
	case hasCode(err, "53300"):
		return slowDown(err, "PostgreSQL has no connection to spare; if this lasts, "+
			"lower pool_max_conns in sink.url, or raise the server's limit")
	case hasCode(err, "53"):
		return slowDown(err,
			"PostgreSQL is short of memory or another resource (SQLSTATE "+code+"); delivery goes on more slowly")
	case hasCode(err, schemaClass, "3F", "0A", unreadyObject):
		return sink.NeedsOperator(err, "the target's schema does not fit the change (SQLSTATE %s)", code)
	case hasCode(err, routineClasses...):
		return sink.NeedsOperator(err, "a trigger or function in the target fails (SQLSTATE %s); mend or disable it",
			code)
	case hasCode(err, passing...):
		return sink.Transient(err, "PostgreSQL is busy or restarting (SQLSTATE %s); delivery resumes by itself", code)
	default:
		return sink.NeedsOperator(err, "PostgreSQL fails with SQLSTATE %s, which does not pass by itself; see its log",
			code)
	}
}

func classifyChange(err error, failure *pgconn.PgError) error {
	switch code := failure.Code; {
	case code == untranslatable:
		return sink.BadChange(err,
			"PostgreSQL cannot hold a character of a value: NUL in jsonb, or one outside the database's encoding")
	// The server's source file tells these two apart in any language.
	case code == limitExceeded && failure.File == "hio.c":
		return sink.BadChange(err, "a row is too large for PostgreSQL, "+
			"which needs it within 8,160 bytes once long values are set aside; exclude some columns")
	case code == limitExceeded && (failure.File == "indextuple.c" || strings.HasPrefix(failure.File, "nbt")):
		return sink.BadChange(err,
			"a key or indexed value is too large for PostgreSQL, whose index entries stop at 2,704 bytes")
	case code == duplicateKey || code == brokenExclusion:
		return sink.BadChange(err,
			"the change conflicts with another row under constraint %q of target table %q (SQLSTATE %s); "+
				"if rows swap values, make the constraint DEFERRABLE", failure.ConstraintName, failure.TableName, code)
	// A partition's bounds are a check without a name.
	case code == brokenCheck && failure.ConstraintName == "" && strings.HasPrefix(failure.File, "exec"):
		return sink.BadChange(err, "no partition of target table %q takes the row; create one for it",
			failure.TableName)
	case code == brokenNotNull && failure.ColumnName != "":
		return sink.BadChange(err, "the change gives no value for column %q of target table %q, which is NOT NULL",
			failure.ColumnName, failure.TableName)
	case code == brokenNotNull && failure.DataTypeName != "":
		return sink.BadChange(err, "the change gives no value for a column of domain %q, which is NOT NULL",
			failure.DataTypeName)
	case hasCode(err, "23") && failure.ConstraintName != "":
		return sink.BadChange(err, "the change breaks constraint %q of target table or domain %q (SQLSTATE %s)",
			failure.ConstraintName, cmp.Or(failure.TableName, failure.DataTypeName), code)
	default:
		return sink.BadChange(err, "PostgreSQL refuses a value of the change (SQLSTATE %s)", code)
	}
}

// classifyPooler goes by the text, since PgBouncer gives one code to all its errors.
func classifyPooler(err error, message string) error {
	says := func(phrases ...string) bool {
		return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(message, phrase) })
	}
	switch {
	case says("pooling mode"):
		return sink.NeedsOperator(err, "the pooler allows no transactions; set its pool_mode to transaction or session")
	case says("authentication failed", "no such user", "not allowed", "login rejected"):
		return sink.NeedsOperator(err, refusedLogin)
	case says("no such database", "does not exist"):
		return sink.NeedsOperator(err,
			"the database or the user in sink.url does not exist, or the pooler does not know it")
	case says("unsupported startup parameter"):
		return sink.NeedsOperator(err,
			"the pooler refuses a parameter in sink.url, such as search_path; remove it, and set it with ALTER ROLE")
	case says("SSL required"):
		return sink.NeedsOperator(err, "the pooler requires TLS; change sslmode in sink.url")
	case says("no more connections allowed", "query_wait_timeout"):
		return slowDown(err, "the pooler has no connection to spare; "+
			"if this lasts, lower pool_max_conns in sink.url, or enlarge the pool")
	default:
		return sink.Transient(err,
			"the pooler lost PostgreSQL, or cannot log in to it; delivery resumes by itself when it can")
	}
}

func classifyConnection(err error) error {
	switch {
	case is[*tls.CertificateVerificationError](err) ||
		is[x509.UnknownAuthorityError](err) || is[x509.CertificateInvalidError](err):
		return sink.NeedsOperator(err,
			"PostgreSQL's certificate is untrusted, expired or for another host; check it, and sslrootcert in sink.url")
	// pgx has no type for this. If sslmode lets it try again without TLS, that attempt's error comes last.
	case strings.HasSuffix(err.Error(), "server refused TLS connection"):
		return sink.NeedsOperator(err, "PostgreSQL does not offer TLS; turn that on, or change sslmode in sink.url")
	case errors.Is(err, pgconn.ErrReadOnlyConnection):
		return sink.NeedsOperator(err, isReadOnly)
	case errors.Is(err, context.DeadlineExceeded):
		return sink.Transient(err, "PostgreSQL did not answer in time: "+
			"it is unreachable or overloaded, or another session holds a lock; delivery resumes by itself")
	default:
		return sink.Transient(err, "PostgreSQL is unreachable; delivery resumes by itself")
	}
}

func slowDown(cause error, hint string) error {
	return &tideline.SinkError{Class: tideline.Transient, SlowDown: true, Hint: hint, Err: cause}
}
