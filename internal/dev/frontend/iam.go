package frontend

import (
	"slices"
	"strings"
	"sync"

	"cloud.google.com/go/iam/apiv1/iampb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A Binding gives a principal a role on an instance or a database.
type Binding struct {
	Principal string
	Role      Role
	Resource  string
	// Until is a database, or empty. The binding is taken away once that database has had a session.
	Until string
}

// Guide returns what docs/first-run.md grants to [Principal]. The role for
// the first start, which would hide any other that is missing, lasts only until
// the metadata database exists.
func Guide(source, metadata string) []Binding {
	instance, _, _ := strings.Cut(metadata, "/databases/")
	return []Binding{
		{Principal: Principal, Role: DatabaseReader, Resource: source},
		{Principal: Principal, Role: SchemaWatcher, Resource: source},
		{Principal: Principal, Role: DatabaseUser, Resource: metadata},
		{Principal: Principal, Role: DatabaseAdmin, Resource: instance, Until: metadata},
	}
}

// Grant adds bindings, which hold from the next call on.
func (s *Server) Grant(bindings ...Binding) {
	s.policy.mu.Lock()
	defer s.policy.mu.Unlock()
	s.policy.bindings = append(s.policy.bindings, bindings...)
}

// Revoke removes every binding of the roles. Calls that are open go on.
func (s *Server) Revoke(roles ...Role) {
	s.policy.mu.Lock()
	defer s.policy.mu.Unlock()
	s.policy.bindings = slices.DeleteFunc(s.policy.bindings, func(b Binding) bool {
		return slices.Contains(roles, b.Role)
	})
}

type policy struct {
	mu       sync.Mutex
	bindings []Binding
	// roleSessions are the sessions that have a database role.
	roleSessions []string
}

func (p *policy) allows(principal string, needed permission, resource string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.bindings, func(b Binding) bool {
		return b.Principal == principal && strings.HasPrefix(resource+"/", b.Resource+"/") &&
			slices.Contains(permissionsOf[b.Role], needed)
	})
}

// authorize comes before any look at the resource, so a caller without the
// permission cannot tell whether it exists.
func (p *policy) authorize(c *call) error {
	needed, known := permissionsFor(c)
	if !known {
		return status.Errorf(codes.Unimplemented, "the stand-in does not know the permission for %s", c.method)
	}
	if p.hasDatabaseRole(c) {
		// What the role may read is then for the database to say.
		needed = []permission{"databases.useRoleBasedAccess", "databaseRoles.use"}
	}
	for _, one := range needed {
		if !p.allows(c.principal, one, c.resource) {
			return status.Errorf(codes.PermissionDenied,
				"Caller is missing IAM permission spanner.%s on resource %s.", one, c.resource)
		}
	}
	return nil
}

func permissionsFor(c *call) (needed []permission, known bool) {
	needed, known = methodPermissions[c.method]
	needed = slices.Clone(needed)
	switch options := c.begins(); {
	case options.GetReadWrite() != nil:
		needed = append(needed, "databases.beginOrRollbackReadWriteTransaction")
	case options.GetPartitionedDml() != nil:
		needed = append(needed, "databases.beginPartitionedDmlTransaction")
	case options != nil:
		needed = append(needed, "databases.beginReadOnlyTransaction")
	}
	if read, ok := c.request.(interface{ GetDataBoostEnabled() bool }); ok && read.GetDataBoostEnabled() {
		needed = append(needed, "databases.useDataBoost")
	}
	return needed, known
}

func (p *policy) hasDatabaseRole(c *call) bool {
	if create, ok := c.request.(*spannerpb.CreateSessionRequest); ok {
		return create.GetSession().GetCreatorRole() != ""
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Contains(p.roleSessions, c.resource)
}

// noteSession takes note of a session that has just been made.
func (p *policy) noteSession(request *spannerpb.CreateSessionRequest, name string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if request.GetSession().GetCreatorRole() != "" {
		p.roleSessions = append(p.roleSessions, name)
	}
	p.bindings = slices.DeleteFunc(p.bindings, func(b Binding) bool { return b.Until == request.GetDatabase() })
}

// test answers TestIamPermissions, which the emulator lacks.
func (p *policy) test(principal string, request *iampb.TestIamPermissionsRequest) *iampb.TestIamPermissionsResponse {
	response := &iampb.TestIamPermissionsResponse{}
	for _, name := range request.GetPermissions() {
		if p.allows(principal, permission(strings.TrimPrefix(name, "spanner.")), request.GetResource()) {
			response.Permissions = append(response.Permissions, name)
		}
	}
	return response
}
