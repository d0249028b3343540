package simulator

import (
	"regexp"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// A Membership makes one database role a member of another.
type Membership struct{ Role, Grantee string }

// SetMemberships gives a database, simulated or not, the information schema's view
// of who is a member of which role. The emulator lacks it.
func (s *Server) SetMemberships(database string, memberships ...Membership) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.memberships[database] = memberships
}

// membershipsQuery has the view's name in GoogleSQL and in PostgreSQL.
var membershipsQuery = regexp.MustCompile(
	`(?i)^SELECT role_name, grantee FROM information_schema\.(role_grantees|applicable_roles)$`)

// membershipsFor returns the answer to a request, if it is a query of that view.
func (s *Server) membershipsFor(database, method string, request []byte) (_ []Membership, asked bool) {
	s.mu.Lock()
	memberships, set := s.memberships[database]
	s.mu.Unlock()
	query := &spannerpb.ExecuteSqlRequest{}
	if !set || method != "ExecuteStreamingSql" || proto.Unmarshal(request, query) != nil {
		return nil, false
	}
	return memberships, membershipsQuery.MatchString(query.GetSql())
}

func answerMemberships(call grpc.ServerStream, memberships []Membership) error {
	result := &spannerpb.PartialResultSet{
		Metadata: metadataOf(
			field("role_name", spannerpb.TypeCode_STRING),
			field("grantee", spannerpb.TypeCode_STRING),
		),
	}
	for _, m := range memberships {
		result.Values = append(result.Values, text(m.Role), text(m.Grantee))
	}
	return call.SendMsg(result)
}
