package simulator

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"
)

// The service's documented limits on change stream queries.
const (
	minHeartbeatMillis = 1_000
	maxHeartbeatMillis = 300_000
	maxReaders         = 20
	maxMutableWindow   = 30 * time.Minute
	defaultRetention   = 7 * 24 * time.Hour
	// Google's front ends make further calls on a connection wait.
	maxStreamsAConnection = 100
)

// clockSkew is how far in the future a start may be. Readers take "now" from
// the emulator, whose clock runs ahead of the host's.
const clockSkew = time.Second

var (
	callPattern  = regexp.MustCompile(`(?i)\b((?:spanner\.)?(?:read_json_|read_proto_bytes_|read_))(\w+)\s*\(([^)]*)\)`)
	unquote      = strings.NewReplacer("`", "", `"`, "")
	argumentList = []string{"start_timestamp", "end_timestamp", "partition_token", "heartbeat_milliseconds"}
)

// A functionCall is a call of a change stream's function in SQL text.
type functionCall struct {
	prefix    string
	arguments []string
}

type streamRequest struct {
	*spannerpb.ExecuteSqlRequest
	call      functionCall
	role      string
	streaming bool
}

// findCall looks for a call that reads this stream, in any dialect or mode.
func (s *Stream) findCall(sql string) (functionCall, bool) {
	match := callPattern.FindStringSubmatch(unquote.Replace(sql))
	if match == nil {
		return functionCall{}, false
	}
	// A stream's own name may begin with "json_", so compare from the end.
	name, stream := strings.ToLower(match[1]+match[2]), strings.ToLower(s.Name)
	prefix, ok := strings.CutSuffix(name, stream)
	switch strings.TrimPrefix(prefix, "spanner.") {
	case "read_", "read_json_", "read_proto_bytes_":
		return functionCall{prefix, strings.Split(match[3], ",")}, ok
	}
	return functionCall{}, false
}

// asksForMode reports whether a query asks for the partition mode of this
// stream, and the emulator's answer would be wrong.
func (s *Stream) asksForMode(query *spannerpb.ExecuteSqlRequest) bool {
	words := strings.ToLower(query.GetSql())
	for _, value := range query.GetParams().GetFields() {
		words += " '" + strings.ToLower(value.GetStringValue()) + "'"
	}
	return s.Timeline.config.Mutable && strings.Contains(words, "change_stream_options") &&
		strings.Contains(words, "'partition_mode'") && strings.Contains(words, "'"+strings.ToLower(s.Name)+"'")
}

func answerMode(call grpc.ServerStream, streaming bool) error {
	metadata := metadataOf(field("option_value", spannerpb.TypeCode_STRING))
	row := []*structpb.Value{text("MUTABLE_KEY_RANGE")}
	if streaming {
		return call.SendMsg(&spannerpb.PartialResultSet{Metadata: metadata, Values: row})
	}
	return call.SendMsg(&spannerpb.ResultSet{Metadata: metadata, Rows: []*structpb.ListValue{{Values: row}}})
}

// argument returns the value of a positional argument; "" is NULL.
func (r streamRequest) argument(i int) (string, error) {
	word := strings.TrimSpace(r.call.arguments[i])
	if name, rest, named := strings.Cut(word, "=>"); named {
		if !strings.EqualFold(strings.TrimSpace(name), argumentList[i]) {
			return "", status.Errorf(codes.InvalidArgument, "argument %d must be %s", i+1, argumentList[i])
		}
		word = strings.TrimSpace(rest)
	}
	word, _, _ = strings.Cut(word, "::")
	if _, err := strconv.Atoi(word); err == nil {
		return word, nil
	}
	if strings.EqualFold(word, "null") {
		return "", nil
	}
	value := r.GetParams().GetFields()[strings.NewReplacer("@", "", "$", "p").Replace(word)]
	if _, null := value.GetKind().(*structpb.Value_NullValue); !null && value.GetStringValue() == "" {
		return "", status.Errorf(
			codes.InvalidArgument,
			"%s: parameter %s is missing, empty or of the wrong type",
			argumentList[i],
			word,
		)
	}
	return value.GetStringValue(), nil
}

// checkShape refuses a request that could read no stream of this kind.
func (s *Stream) checkShape(r streamRequest) error {
	want := len(argumentList)
	if s.Timeline.config.Dialect == PostgreSQL {
		want++ // read_options
	}
	selector := r.GetTransaction()
	readOnly := selector.GetSingleUse().GetReadOnly()
	strong := selector.GetSelector() == nil ||
		readOnly != nil && (readOnly.GetTimestampBound() == nil || readOnly.GetStrong())
	switch function := s.Timeline.form.function(); {
	case !strings.EqualFold(r.call.prefix, function):
		return status.Errorf(
			codes.InvalidArgument,
			"function %s%s not found; this stream is read with %s%[2]s",
			r.call.prefix,
			s.Name,
			function,
		)
	case len(r.call.arguments) < want || len(r.call.arguments) > len(argumentList)+1:
		return status.Errorf(codes.InvalidArgument, "%s%s takes %d arguments", function, s.Name, want)
	case !r.streaming:
		return status.Error(codes.InvalidArgument, "change stream queries must use ExecuteStreamingSql")
	case !strong:
		return status.Error(codes.InvalidArgument, "change stream queries must be strong single-use reads")
	}
	return nil
}

// parse fills in a query's arguments, as far as they can be read.
func (r streamRequest) parse(q *Query) error {
	words := make([]string, len(argumentList))
	for i := range words {
		var err error
		if words[i], err = r.argument(i); err != nil {
			return err
		}
	}
	q.Partition = cmp.Or(words[2], Root)
	var err error
	q.Start, err = time.Parse(time.RFC3339Nano, words[0])
	if err != nil {
		return status.Error(codes.InvalidArgument, "start_timestamp must be a timestamp and not NULL")
	}
	q.End, err = time.Parse(time.RFC3339Nano, words[1])
	if err != nil && words[1] != "" {
		return status.Error(codes.InvalidArgument, "end_timestamp must be a timestamp or NULL")
	}
	millis, err := strconv.ParseInt(words[3], 10, 64)
	if err != nil {
		return status.Error(codes.InvalidArgument, "heartbeat_milliseconds must be an integer and not NULL")
	}
	if millis < minHeartbeatMillis || millis > maxHeartbeatMillis {
		return status.Errorf(
			codes.OutOfRange,
			"heartbeat_milliseconds must be between %d and %d",
			minHeartbeatMillis,
			maxHeartbeatMillis,
		)
	}
	q.Heartbeat = time.Duration(millis) * time.Millisecond
	return nil
}

// checkTimes applies the rules on a query's range, but for the life of its partition.
func (s *Stream) checkTimes(q *Query) error {
	now, mutable := time.Now(), s.Timeline.config.Mutable
	switch oldest := now.Add(-s.retention); {
	case q.Start.After(now.Add(clockSkew)):
		return status.Errorf(codes.OutOfRange, "%s Received start_timestamp: %s", StartTooNew, instantOf(q.Start))
	case q.Start.Before(oldest) && s.Timeline.endedBefore(q.Partition, oldest):
		return status.Errorf(codes.OutOfRange, "%s Its records have expired.", PartitionExpired)
	case q.Start.Before(oldest):
		return status.Errorf(codes.OutOfRange, "%s The earliest read timestamp is %s", StartTooOld, instantOf(oldest))
	case !q.End.IsZero() && q.End.Before(q.Start):
		return status.Error(codes.InvalidArgument, "start_timestamp must not be after end_timestamp")
	case mutable && q.End.IsZero():
		return status.Error(codes.InvalidArgument, "end_timestamp must not be NULL in a MUTABLE_KEY_RANGE stream")
	case mutable && s.manners.strictWindow && q.End.Sub(q.Start) > maxMutableWindow:
		return status.Errorf(
			codes.OutOfRange,
			"end_timestamp must be at most %s after start_timestamp",
			maxMutableWindow,
		)
	case mutable && min(q.End.Sub(now), q.End.Sub(q.Start)) > maxMutableWindow:
		return status.Errorf(
			codes.OutOfRange,
			"end_timestamp must be at most %s after the later of now and start_timestamp",
			maxMutableWindow,
		)
	}
	return nil
}
